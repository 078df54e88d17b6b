import pytest

from moorage.cli.app import all_modules, load_commands
from moorage.cli.options import kind_and_name
from moorage.errors import InputError

KINDS = {"pod": ("po",), "job": ()}


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("train", (None, "train")),
        ("job", (None, "job")),
        ("job/train", ("job", "train")),
        ("job.batch/train", ("job", "train")),
        ("Pods/train-0", ("pod", "train-0")),
        ("po/a.b", ("pod", "a.b")),
        ("vision/train", (None, "vision/train")),
    ],
)
def test_a_kind_is_read_as_kubectl_reads_it(text, read):
    assert kind_and_name(text, KINDS) == read


def test_a_kind_needs_a_name():
    with pytest.raises(InputError, match="Write job/NAME"):
        kind_and_name("job/", KINDS)


def flags_of_each(commands, prefix=""):
    for name, command in commands.items():
        if hasattr(command, "commands"):
            yield from flags_of_each(command.commands, f"{prefix}{name} ")
        else:
            yield prefix + name, {flag for parameter in command.params for flag in parameter.opts}


def test_whatever_deletes_asks_and_whatever_asks_has_a_dry_run():
    flags = dict(flags_of_each(load_commands(all_modules())))
    asking = {name for name in flags if "--yes" in flags[name]}

    assert {name for name in flags if name.endswith((" delete", " kill", " drain"))} <= asking
    assert [name for name in asking if "--dry-run" not in flags[name]] == []
