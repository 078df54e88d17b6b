"""`moorage download`: the init container that fills a cache with a function's models and resources.

An entry is written under another name and then renamed, so one that exists is whole. Pods that share a cache
wait for each other's lock, and each file is fetched once.
"""

import asyncio
import fcntl
import hashlib
import os
import shutil
from pathlib import Path

import aiohttp
from huggingface_hub import snapshot_download
from yarl import URL

from moorage.api.v1alpha1.functions import Artifact
from moorage.errors import MoorageError, quoted
from moorage.functions.decisions.downloads import Download, Repository, cache_entry, repository

_SILENT_SECONDS = 120


def fetch(cache: Path, download: Download) -> bool:
    """Returns False if the cache had it already."""
    artifact = download.artifact
    entry = cache / cache_entry(artifact)
    if entry.exists():
        return False
    token = os.environ.get(download.token_variable, "").strip()
    partial = entry.with_suffix(".partial")
    try:
        with entry.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if entry.exists():
                return False
            partial.mkdir(exist_ok=True)
            if source := repository(artifact.uri):
                _from_hugging_face(source, artifact.version, token, partial)
            else:
                asyncio.run(_over_https(artifact, token, partial))
            partial.rename(entry)
    except Exception as error:
        # The errors of Hugging Face's client share no base class.
        cause = " ".join(str(error).split()) or type(error).__name__
        raise MoorageError(f"cannot download {artifact.name}: {cause}") from error
    return True


def _from_hugging_face(source: Repository, revision: str, token: str, folder: Path) -> None:
    # Without the hub, its client would take what an earlier try left in the folder for the whole.
    shutil.rmtree(folder)
    folder.mkdir()
    snapshot_download(
        source.name,
        revision=revision or None,
        allow_patterns=[source.path, f"{source.path}/*"] if source.path else None,
        local_dir=folder,
        token=token or None,
    )
    shutil.rmtree(folder / ".cache", ignore_errors=True)
    if not any(folder.iterdir()):
        raise MoorageError(f"{source.name} has no file {quoted(source.path)}")


async def _over_https(artifact: Artifact, token: str, folder: Path) -> None:
    url = URL(artifact.uri, encoded=True)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    timeout = aiohttp.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
    digest = hashlib.sha256()
    async with (
        aiohttp.ClientSession(timeout=timeout, trust_env=True) as session,
        session.get(url, headers=headers) as reply,
    ):
        if reply.status != 200:
            raise MoorageError(f"{url.host} answers {reply.status}")
        if reply.url.scheme != "https":
            raise MoorageError(f"{url.host} redirects to plain HTTP")
        with (folder / (Path(url.name).name or artifact.name)).open("wb") as file:
            async for chunk in reply.content.iter_any():
                file.write(chunk)
                digest.update(chunk)
            file.flush()
            os.fsync(file.fileno())
    if artifact.sha256 not in (None, digest.hexdigest()):
        raise MoorageError(f"its SHA-256 is {digest.hexdigest()}, not {artifact.sha256}")
