import subprocess
import sys

import pytest
from typer.main import get_group

from moorage.cli.main import app_for, build_app

COMMANDS = sorted(get_group(build_app()).commands)


def offered(app):
    return set(get_group(app).commands)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_is_found_in_the_app_that_is_built_for_it(command):
    assert command in offered(app_for(command))


@pytest.mark.parametrize("word", ["", "--help", "stauts", "fleet", "run_stage"])
def test_any_other_word_gets_every_command_for_help_and_hints(word):
    assert offered(app_for(word)) == set(COMMANDS)


def test_a_command_loads_no_other_command_s_module():
    script = "import sys; from moorage.cli.main import app_for; app_for('audit'); print(*sys.modules)"

    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert [name for name in loaded if name.startswith("moorage.cli.commands.")] == [
        "moorage.cli.commands.audit"
    ]
