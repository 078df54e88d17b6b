"""Runs the command line in this process."""

import sys

import pytest

from moorage.cli.main import main


@pytest.fixture
def moorage(capsys, monkeypatch):
    """Returns the exit code, stdout and stderr. What would be a traceback fails the test."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["moorage", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run
