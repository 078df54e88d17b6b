import re

import pytest

NESTED_ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{level}: &a{level} [*a{level - 1}, *a{level - 1}]\n" for level in range(1, 40)
)
LONG_TEXT_ALIASED = f"text: &text {'x' * 100_000}\nlist: [{', '.join(['*text'] * 30_000)}]\n"
READERS = [("manifests", "--config"), ("convert",)]


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "scheduling: {preemption: false}\nleader: {}\nscheduling: {}\n",
            'line 3 repeats the key "scheduling"',
        ),
        ('{"scheduling": {},\n "scheduling": {}}', 'line 2 repeats the key "scheduling"'),
        (NESTED_ALIASES, "at most 1000000 values"),
        (LONG_TEXT_ALIASED, "at most 16 MiB"),
        ("a: &a [*a]", "nest at most 64 deep"),
        ("[" * 5000 + "]" * 5000, "nest at most 64 deep"),
        ("a: !!bool maybe", "maybe"),
    ],
    ids=["twice", "twice in JSON", "nested aliases", "long text", "own anchor", "deep", "tag"],
)
def test_every_reader_refuses_a_bad_file_by_its_name_and_cause(moorage, tmp_path, reader, text, cause):
    file = tmp_path / "input.yaml"
    file.write_text(text)

    code, out, err = moorage(*reader, file)

    assert (code, out) == (2, "")
    assert str(file) in err
    assert cause in err


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_are_read_as_editors_save_them(moorage, tmp_path, encoding):
    file = tmp_path / "settings.yaml"
    file.write_text("---\r\nleader:\r\n  leaseSeconds: 77\r\n", encoding=encoding)

    code, out, _ = moorage("manifests", "--config", file)

    assert code == 0
    assert re.search(r"leaseSeconds\W+77", out)
