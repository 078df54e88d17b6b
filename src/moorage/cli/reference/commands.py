"""The page of commands. It reads Typer's objects, whose classes differ between its versions."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any

from moorage.cli.app import all_modules, load_commands
from moorage.cli.reference.markdown import NOTICE, table, text

_HEADERS = ("Argument or flag", "Default", "Meaning")
_SHARED_BY = 4
"""A flag that this many commands have, with the same words, is described once."""


def commands_page() -> str:
    leaves = dict(sorted(_leaves("moorage", load_commands(all_modules()))))
    commands = {name: command for name, command in leaves.items() if not command.hidden}
    hidden = {name: command for name, command in leaves.items() if command.hidden}
    shared = _shared(parameter for command in commands.values() for parameter in _parameters(command))
    lines = [
        NOTICE,
        "# Commands",
        "",
        "[Settings and metrics](settings.md#command-line) has the exit codes and the guides.",
        "",
    ]
    index = ((f"[`{name}`](#{name.replace(' ', '-')})", text(_help(c)[0])) for name, c in commands.items())
    lines += [
        *table(("Command", "Does"), index),
        "## Shared flags",
        "",
        *table(("Flag", *_HEADERS[1:]), shared),
    ]
    for name, command in commands.items():
        parameters = _parameters(command)
        usage = " ".join([name, *(_usage(p) for p in parameters if p.param_type_name == "argument")])
        lines += [f"## {name}", "", *((f"`{usage}`", "") if usage != name else ())]
        lines += [line for paragraph in _help(command) for line in (text(paragraph), "")]
        if aliases := [
            f"`{alias}`" for alias, other in hidden.items() if _function(other) is _function(command)
        ]:
            lines += [f"Also spelt {', '.join(aliases)}.", ""]
        own = (
            _row(p) for p in parameters if _row(p) not in shared and (p.help or p.param_type_name == "option")
        )
        lines += table(_HEADERS, own)
        if also := [f"`{p.opts[0]}`" for p in parameters if _row(p) in shared]:
            lines += [f"[Shared flags](#shared-flags): {', '.join(also)}.", ""]
    return "\n".join(lines)


def _shared(parameters: Iterable[Any]) -> list[tuple[str, str, str]]:
    """A flag that has several meanings is shared only in the commonest."""
    uses = Counter((p.opts[0], _row(p)) for p in parameters if p.param_type_name == "option")
    return sorted(
        {flag: row for (flag, row), count in reversed(uses.most_common()) if count >= _SHARED_BY}.values()
    )


def _leaves(prefix: str, commands: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for word, command in commands.items():
        if hasattr(command, "commands"):
            yield from _leaves(f"{prefix} {word}", command.commands)
        else:
            yield f"{prefix} {word}", command


def _function(command: Any) -> object:
    return inspect.unwrap(command.callback)


def _parameters(command: Any) -> list[Any]:
    return [parameter for parameter in command.params if not parameter.hidden]


def _help(command: Any) -> list[str]:
    return str(command.help or "").split("\n\n")


def _usage(argument: Any) -> str:
    word = str(argument.metavar or argument.name.upper())
    word += "..." if argument.nargs < 0 and "..." not in word else ""
    return word if argument.required or word.startswith("[") else f"[{word}]"


def _row(parameter: Any) -> tuple[str, str, str]:
    default = parameter.default
    if parameter.param_type_name == "argument":
        name = _usage(parameter)
    else:
        value = parameter.metavar or (
            "|".join(m.value for m in type(default)) if isinstance(default, Enum) else ""
        )
        name = ", ".join((*parameter.opts, *parameter.secondary_opts))
        name += "" if parameter.is_flag else f" {value or 'VALUE'}" + "..." * parameter.multiple
    default = default.value if isinstance(default, Enum) else default
    silent = default is None or default is False or default in ("", [], ())
    return (
        f"`{name}`",
        "Required" if parameter.required else "" if silent else f"`{default}`",
        text(parameter.help or ""),
    )
