import io
import json
import re
import sys
from pathlib import Path

import pytest
import yaml

from moorage import cli
from moorage.cli.output import Format, print_columns, print_result, print_yaml


@pytest.mark.parametrize("text", ["y", "N", "1e3", "08", "0o17", "-1E-3", "no"])
def test_a_string_that_kubectl_would_take_for_something_else_is_quoted(capsys, text):
    print_yaml([{text: text, "plain": "word"}])

    out = capsys.readouterr().out
    assert out == f"'{text}': '{text}'\nplain: word\n"
    assert yaml.safe_load(out) == {text: text, "plain": "word"}


def test_output_is_utf_8_in_an_ascii_locale(moorage, monkeypatch, tmp_path):
    manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"say": "grüß ☃"}}
    (file := tmp_path / "in.json").write_text(json.dumps(manifest))
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        assert moorage("convert", file, "-o", "json")[0] == 0
    assert json.loads(stdout.buffer.getvalue().decode("utf-8")) == [manifest]


@pytest.mark.parametrize("text", ["grüß ☃ 日本 🚀", "a\x85b", "a\u2028b", "\x1b[2J", "\ufeffa", "a\x9bb"])
def test_yaml_gives_any_text_back_and_escapes_only_what_a_terminal_would_act_on(capsys, text):
    print_yaml([{"say": text}])

    out = capsys.readouterr().out
    assert yaml.safe_load(out) == {"say": text}
    assert out.rstrip("\n").isprintable()
    assert (text in out) == text.isprintable()


def test_convert_keeps_text_outside_ascii(moorage, tmp_path):
    manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"say": "grüß ☃"}}
    (file := tmp_path / "in.json").write_text(json.dumps(manifest))

    assert "say: grüß ☃\n" in moorage("convert", file)[1]


@pytest.mark.parametrize(
    ("output", "printed"),
    [("table", "A\n1\n"), ("wide", "A   B\n1   2\n"), ("json", "[\n  1,\n  2\n]\n"), ("yaml", "- 1\n- 2\n")],
)
def test_a_result_is_printed_in_the_format_that_was_asked_for(capsys, output, printed):
    output = Format(output)

    print_result(output, [1, 2], lambda row: print_columns(output, ("A", "B"), [row], wide=["B"]))

    assert capsys.readouterr().out == printed


def test_no_command_takes_all_but_json_for_a_table():
    """It would print a table for `-o yaml`. Use `print_result`, or `output.is_data` and `print_data`."""
    print_yaml_by_default = {"convert.py", "manifests.py", "run.py"}
    folder = Path(cli.__file__).parent

    comparing = {
        file.name
        for file in folder.rglob("*.py")
        if re.search(r"(is|is not|==|!=) Format\.(JSON|TABLE)", file.read_text())
    }

    assert comparing == print_yaml_by_default
