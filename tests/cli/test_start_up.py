import subprocess
import sys

import pytest

from moorage.cli import index
from moorage.cli.app import all_modules, load_commands


def modules_after(*arguments):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import moorage.__main__"
    return (
        subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split("\n")[-2].split()
    )


def test_the_index_has_every_command_with_its_module():
    registered = {
        name: module
        for module in all_modules()
        for name, command in load_commands([module]).items()
        if not command.hidden
    }

    assert registered == index.MODULE_OF, "give the command a row in src/moorage/cli/index.py"


def test_help_lists_every_command(moorage):
    code, out, _ = moorage("--help")

    assert out in moorage()[1:]
    assert code == 0
    assert [name for name in index.MODULE_OF if f"\n  {name} " not in out] == []


def test_a_typing_mistake_gets_a_hint(moorage):
    code, _, err = moorage("stauts")

    assert (code, "Did you mean 'status'" in err) == (2, True)


def test_help_imports_no_command_and_nothing_heavy():
    heavy = ("moorage.cli.commands.", "typer", "rich", "asyncio", "msgspec", "importlib.metadata")

    assert [name for name in modules_after("--help") if name.startswith(heavy)] == []


def test_a_command_loads_no_other_command_s_module():
    loaded = modules_after("audit", "--help")

    assert [name for name in loaded if name.startswith("moorage.cli.commands.")] == [
        "moorage.cli.commands.audit"
    ]
    assert "rich" not in loaded


@pytest.mark.slow
def test_bash_completes_commands_flags_and_choices_and_is_silent_with_no_cluster(tmp_path):
    (tmp_path / "moorage").write_text(f'#!/bin/sh\nexec {sys.executable} -m moorage "$@"\n')
    (tmp_path / "moorage").chmod(0o755)
    script = f"""
    export PATH={tmp_path}:$PATH KUBECONFIG={tmp_path}/none
    source <(moorage completion bash)
    tab() {{
        COMP_WORDS=(moorage "$@"); COMP_CWORD=$#
        _moorage_completion moorage; echo "${{COMPREPLY[*]}}"
    }}
    tab te; tab function key cr; tab run --gpu-; tab audit -o y; tab run -n ''
    """

    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)

    assert (done.stdout.splitlines(), done.stderr) == (["team", "create", "--gpu-memory", "yaml", ""], "")
