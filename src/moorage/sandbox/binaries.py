"""Kubernetes and etcd from conda-forge, installed once per user."""

import asyncio
import fcntl
import os
import sys
from collections.abc import Callable
from pathlib import Path

from moorage.errors import MoorageError

KUBERNETES = "1.34"
_PACKAGES = [f"kubernetes-server={KUBERNETES}", f"kubernetes-client={KUBERNETES}", "etcd"]


def ensure_binaries(progress: Callable[[str], None] = lambda _: None) -> Path:
    """The folder with etcd, kubectl and the kube-* servers. $MOORAGE_KUBE_BIN names one of your own."""
    if own := os.environ.get("MOORAGE_KUBE_BIN"):
        return Path(own).absolute()
    if sys.platform != "linux":
        raise MoorageError("the sandbox needs Linux, the only system that Kubernetes' servers are built for")
    try:
        what = f"Kubernetes {KUBERNETES} and etcd"
        return conda_programs(f"kubernetes-{KUBERNETES}", _PACKAGES, what, progress)
    except MoorageError as error:
        raise MoorageError(
            f"{error}. Check the network, or set MOORAGE_KUBE_BIN to a folder that has these programs."
        ) from error


def conda_programs(
    name: str, packages: list[str], what: str, progress: Callable[[str], None] = lambda _: None
) -> Path:
    """The `bin` folder of a set of conda-forge's packages, which is cached under `name`."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moorage"
    prefix = cache / name
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "install.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (prefix / "complete").exists():
                progress(f"Installing {what} from conda-forge into {prefix}")
                asyncio.run(_install(prefix, packages))
                (prefix / "complete").touch()
    except Exception as error:
        # The installer's errors share no base class.
        raise MoorageError(f"cannot install {what}: {' '.join(str(error).split())}") from error
    return prefix / "bin"


async def _install(prefix: Path, packages: list[str]) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
