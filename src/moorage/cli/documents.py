"""Reads manifests as kubectl would, within limits."""

import json
import sys
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from moorage.errors import InputError, quoted

LARGEST_FILE = 8 * 2**20
DEEPEST = 64
MOST_VALUES = 1_000_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise InputError(f"line {key.start_mark.line + 1} repeats the key {quoted(key.value)}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# Kubernetes takes a time as the string that was written.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_documents(file: Path) -> list[Any]:
    """Every YAML or JSON document of a file, or of stdin for `-`, as plain JSON values."""
    try:
        if str(file) == "-":
            data = sys.stdin.buffer.read(LARGEST_FILE + 1)
        else:
            with file.open("rb") as stream:
                data = stream.read(LARGEST_FILE + 1)
        if len(data) > LARGEST_FILE:
            raise InputError("a file may be at most 8 MiB")
        documents = _parse(data)
        _check_size(documents)
        return list(json.loads(json.dumps(documents, allow_nan=False)))
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from error
    except RecursionError as error:
        raise InputError(f"{file}: values may nest at most {DEEPEST} deep") from error
    except (InputError, yaml.YAMLError, ValueError, TypeError) as error:
        raise InputError(f"{file}: {' '.join(str(error).split())}") from error


def _parse(data: bytes) -> list[Any]:
    try:
        # YAML refuses JSON that is indented with tabs.
        return [json.loads(data)]
    except ValueError:
        return list(yaml.load_all(data, _Loader))


def _check_size(documents: list[Any]) -> None:
    """Aliases let a small file stand for an enormous value, or an endless one."""
    level, seen = documents, 0
    for _ in range(DEEPEST):
        below: list[Any] = []
        for value in level:
            if isinstance(value, dict | list):
                below += value.values() if isinstance(value, dict) else value
                if seen + len(below) > MOST_VALUES:
                    raise InputError(f"a file may hold at most {MOST_VALUES} values, aliases expanded")
        if not below:
            return
        level, seen = below, seen + len(below)
    raise InputError(f"values may nest at most {DEEPEST} deep")
