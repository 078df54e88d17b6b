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
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moorage"
    prefix = cache / f"kubernetes-{KUBERNETES}"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "install.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (prefix / "complete").exists():
                progress(f"Installing Kubernetes {KUBERNETES} and etcd from conda-forge into {prefix}")
                asyncio.run(_install(prefix))
                (prefix / "complete").touch()
    except Exception as error:
        # The installer's errors share no base class.
        hint = "Check the network, or set MOORAGE_KUBE_BIN to a folder that has these programs."
        raise MoorageError(
            f"cannot install Kubernetes and etcd: {' '.join(str(error).split())}. {hint}"
        ) from error
    return prefix / "bin"


async def _install(prefix: Path) -> None:
    import rattler

    records = await rattler.solve(
        ["conda-forge"], _PACKAGES, virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, show_progress=False)
