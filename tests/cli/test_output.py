import pytest
import yaml

from moorage.cli.output import print_yaml


@pytest.mark.parametrize("text", ["y", "N", "1e3", "08", "0o17", "-1E-3", "no"])
def test_a_string_that_kubectl_would_take_for_something_else_is_quoted(capsys, text):
    print_yaml([{text: text, "plain": "word"}])

    out = capsys.readouterr().out
    assert out == f"'{text}': '{text}'\nplain: word\n"
    assert yaml.safe_load(out) == {text: text, "plain": "word"}
