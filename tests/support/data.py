"""Published traces and schemas, which are inputs and not part of the project."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("MOORAGE_DATA") or Path(__file__).parents[2].parent / "shared" / "data")


def data_file(name):
    if not (DATA / name).exists():
        message = f"{name} is not in MOORAGE_DATA ({DATA})"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(message)
    return DATA / name
