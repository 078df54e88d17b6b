"""Container images made of Debian's static busybox, with no registry and no builder."""

import hashlib
import io
import json
import platform
import subprocess
import tarfile
from pathlib import Path

BUSYBOX = Path("/bin/busybox")
SLEEP = ("sh", "-c", "trap exit TERM; sleep 86400 & wait")


def tar_of(files, links=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, content in files.items():
            entry = tarfile.TarInfo(path.lstrip("/"))
            entry.mode = 0o755
            if content is None:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
                archive.addfile(entry)
            else:
                content = content.encode() if isinstance(content, str) else content
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        for path, target in links:
            entry = tarfile.TarInfo(path)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return buffer.getvalue()


def image_archive(tags, files=None, command=SLEEP, env=(), entrypoint=()):
    """What `docker save` would write. `files` maps paths to contents, or to None for a folder."""
    applets = subprocess.check_output([BUSYBOX, "--list"], text=True).split()
    layer = tar_of(
        {"bin": None, "tmp": None, "bin/busybox": BUSYBOX.read_bytes(), **(files or {})},
        [
            (f"bin/{applet}", "busybox")
            for applet in applets
            if applet != "busybox" and f"bin/{applet}" not in (files or {})
        ],
    )
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {
            "Entrypoint": list(entrypoint),
            "Cmd": list(command),
            "Env": ["PATH=/bin:/usr/bin:/usr/sbin", *env],
        },
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": list(tags), "Layers": ["layer.tar"]}]
    return tar_of(
        {"layer.tar": layer, "config.json": json.dumps(config), "manifest.json": json.dumps(manifest)}
    )
