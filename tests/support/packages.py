"""Package images, and an image with the package agent in it."""

import functools
import json
import subprocess
import sys
from pathlib import Path

_LOADED = """
import json, sys, runpy
sys.argv = ["moorage", "run-stage", "no-mode"]
try:
    runpy.run_module("moorage", run_name="__main__")
except SystemExit:
    pass
specs = {name: getattr(module, "__spec__", None) for name, module in sys.modules.items()}
modules = {name: s.origin for name, s in specs.items() if s and s.has_location and s.name == name}
libraries = {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}
print(json.dumps([modules, sorted(libraries - set(modules.values()))]))
"""


def step(path, *arguments, **fields):
    defaults = {"returncodes": [0], "on_host": True, "idempotence": False, "upgrade_step": False}
    return {"name": Path(path).stem, "path": path, "arguments": list(arguments), **defaults, **fields}


def config_json(modes, version="1.0.0", expected=(), name="demo"):
    head = {"schema_version": "v1", "package_name": name, "package_version": version}
    return json.dumps(head | {"expected_config_files": list(expected), "modes": modes})


def folder_image(folder):
    """The files of the image that a package folder's Dockerfile describes."""
    return {
        f"skyhook-package/{p.relative_to(folder)}": p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }


@functools.cache
def agent_image():
    """This very Python, cut down to what `moorage run-stage` loads. The host is mounted over /root."""
    modules, libraries = json.loads(subprocess.check_output([sys.executable, "-c", _LOADED]).splitlines()[-1])
    version, files = f"python{sys.version_info.major}.{sys.version_info.minor}", {}
    modules["moorage.__main__"] = str(Path(modules["moorage"]).with_name("__main__.py"))
    for name, source in modules.items():
        path, depth = Path(source), name.count(".") + 1 + source.endswith("__init__.py")
        target = Path("opt/lib", version, *path.parts[-depth:])
        files[str(target)] = path.read_bytes()
        for cached in path.parent.glob(
            f"__pycache__/{path.stem}.cpython-{sys.version_info.major}{sys.version_info.minor}.pyc"
        ):
            files[str(target.with_suffix(".pyc"))] = cached.read_bytes()
            del files[str(target)]
    for library in map(Path, libraries):
        for alias in (
            p
            for p in library.parent.glob(library.name.partition(".so")[0] + ".so*")
            if p.resolve() == library
        ):
            files[f"opt/lib/{alias.name}"] = library.read_bytes()
    loader = next(Path(library).name for library in libraries if Path(library).name.startswith("ld-"))
    files["opt/bin/python"] = Path(sys.executable).resolve().read_bytes()
    run = f"PYTHONHOME=/opt exec /opt/lib/{loader} --library-path /opt/lib /opt/bin/python -S -m moorage"
    return files | {"bin/moorage": f'#!/bin/sh\n{run} "$@"\n'}
