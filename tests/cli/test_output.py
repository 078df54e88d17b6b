import io
import json
import sys

import pytest
import yaml

from moorage.cli.output import print_yaml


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
