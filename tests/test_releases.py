"""What a release offered is still offered. tests/cluster/test_releases.py does the same for a running one."""

import json
import re

import pytest

from tests.support.releases import ROOT, page


def rows_by_heading(text):
    """The first cell of each row of a generated page, which tests/test_docs.py keeps true to the code."""
    heading = ""
    for line in text.splitlines():
        if line.startswith("#"):
            heading = line.lstrip("# ")
            yield heading, []
        elif line.startswith("| `"):
            yield heading, [cell.strip(" `") for cell in line.split("|")[1:-1]]


def commands_and_flags(root):
    """Which flags the page describes as shared changes with every new command, so those are spelt out."""
    text = page(root, "commands.md")
    rows = [(heading, flags_in(cells)) for heading, cells in rows_by_heading(text)]
    shared = {flags[0]: flags for heading, flags in rows if heading == "Shared flags" and flags}
    aliases = []
    for section in text.split("\n## "):
        for listed in re.findall(r"^\[Shared flags\].*", section, re.MULTILINE):
            rows += [(section.partition("\n")[0], shared[flag]) for flag in re.findall("`(.+?)`", listed)]
        for listed in re.findall(r"^Also spelt .*", section, re.MULTILINE):
            own = [flags for heading, flags in rows if heading == section.partition("\n")[0]]
            aliases += [(alias, flags) for alias in re.findall("`(.+?)`", listed) for flags in own]
    for command, flags in rows + aliases:
        if command != "Shared flags":
            yield command
            yield from (f"{command} {flag}" for flag in flags)


def flags_in(cells):
    """Or else the name of the argument."""
    return re.findall(r"(?<![\w-])--?[\w-]+", cells[0]) or cells[:1] if cells else []


def fields_and_types(root):
    for kind, cells in rows_by_heading(page(root, "objects.md")):
        yield f"{kind} {' '.join(cells[:2])}"


def settings(root):
    schema = json.loads((root / "charts/moorage/values.schema.json").read_text())

    def paths(node, path):
        if "$ref" in node:
            node = node | schema["$defs"][node["$ref"].rpartition("/")[2]]
        yield path
        yield from (f"{path}={value}" for value in node.get("enum", ()))
        for choice in node.get("anyOf", ()):
            yield from paths(choice, path)
        for name, child in node.get("properties", {}).items():
            yield from paths(child, f"{path}.{name}")

    return paths(schema, "")


def metric_and_alert_names(root):
    text = "".join(file.read_text() for file in root.glob("docs/**/*.md"))
    (alerts,) = root.glob("src/**/alerts.yaml")
    return [
        *re.findall(r"`((?:moorage|hami|skyhook)_\w+)", text),
        *re.findall(r"alert: (\w+)", alerts.read_text()),
    ]


@pytest.mark.parametrize("surface", [commands_and_flags, fields_and_types, settings, metric_and_alert_names])
def test_nothing_that_a_release_offered_is_gone(release, surface):
    released = set(surface(release))

    assert len(released) > 30
    assert sorted(released - set(surface(ROOT))) == []
