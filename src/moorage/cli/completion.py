"""Completes the names of objects in a shell. Commands and flags are completed by Typer."""

from collections.abc import Callable
from pathlib import Path

import typer

from moorage.errors import MoorageError

_PATIENCE_SECONDS = 3
_MOST_NAMES = 2000


def names_of(
    plural: str, api_version: str = "moorage.dev/v1alpha1", *, namespaced: bool = False
) -> Callable[[typer.Context, str], list[str]]:
    """For `autocompletion`. It heeds the --kubeconfig, --context and -n that have been typed."""

    def complete(ctx: typer.Context, incomplete: str) -> list[str]:
        import asyncio

        import msgspec

        from moorage.api.meta import Kind, Object
        from moorage.kube.client import ListPage, connect
        from moorage.kube.credentials import Target

        kubeconfig = ctx.params.get("kubeconfig")
        target = Target(Path(kubeconfig).expanduser() if kubeconfig else None, ctx.params.get("context"))

        async def fetch() -> bytes:
            async with connect(target) as client:
                namespace = ctx.params.get("namespace") or client.namespace
                path = Kind(api_version, "", plural, Object).path(namespace if namespaced else "")
                params = {"limit": str(_MOST_NAMES)}
                return await client.call("GET", path, params=params, seconds=_PATIENCE_SECONDS, patient=False)

        try:
            items = msgspec.json.decode(asyncio.run(fetch()), type=ListPage).items or ()
            names = [msgspec.json.decode(item, type=Object).metadata.name for item in items]
        except (MoorageError, msgspec.DecodeError):
            # A message would land in the middle of what is being typed.
            return []
        return [name for name in names if name.startswith(incomplete)]

    return complete
