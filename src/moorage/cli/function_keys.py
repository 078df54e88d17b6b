"""`moorage function key`."""

import re
import secrets
from typing import TYPE_CHECKING, Annotated

import typer

from moorage import clock
from moorage.cli.options import Context, Format, Kubeconfig, Namespace, Output, with_cluster
from moorage.cli.output import print_data, print_table, say, tell
from moorage.errors import InputError, MoorageError, quoted

if TYPE_CHECKING:
    from moorage.kube.client import Client

keys = typer.Typer(no_args_is_help=True, help="API keys. Each opens the functions of its namespace's team.")


def checked_name(name: str) -> str:
    if not re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise InputError(f"{quoted(name)} is not a name: use up to 63 small letters, digits and hyphens")
    return name


@keys.command()
def create(
    name: Annotated[str, typer.Argument(help="Default: a random one.", show_default=False)] = "",
    scope: Annotated[
        list[str] | None, typer.Option(help="May be repeated. Default: invoke and list.")
    ] = None,
    function: Annotated[list[str] | None, typer.Option(help="Only this function. May be repeated.")] = None,
    expires_in: Annotated[str, typer.Option(metavar="DURATION")] = "24h",
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Make a key and print it. Only its hash is stored."""
    from moorage.api.durations import seconds
    from moorage.api.v1alpha1.functions import API_KEYS, KeyScope
    from moorage.functions.commands.lookup import find
    from moorage.functions.keys import DEFAULT_SCOPES, mint

    for unknown in set(scope or ()) - set(KeyScope):
        raise InputError(f"there is no scope {quoted(unknown)}. Use: {', '.join(KeyScope)}.")
    name, lifetime = checked_name(name or f"key-{secrets.token_hex(4)}"), seconds(expires_in)

    async def make(client: "Client") -> None:
        home, ids = namespace or client.namespace, []
        for wanted in function or ():
            if not wanted or not (versions := (await find(client, home, wanted)).versions):
                raise InputError(f"there is no function {quoted(wanted)} in the namespace {home}")
            ids.append(versions[0].spec.function_id)
        token, key = mint(home, name, [KeyScope(word) for word in scope or DEFAULT_SCOPES], lifetime, ids)
        await client.create(API_KEYS, key)
        if output.is_data:
            print_data(
                output, {"name": name, "namespace": home, "key": token, "expiresAt": key.spec.expires_at}
            )
        else:
            tell(f"{key.key} expires at {key.spec.expires_at}. It cannot be shown again.")
            say(token)

    with_cluster(kubeconfig, context, make)


@keys.command("list")
def list_keys(
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """List a namespace's keys."""
    from moorage.api.v1alpha1.functions import API_KEYS

    found = with_cluster(
        kubeconfig, context, lambda client: client.list(API_KEYS, namespace or client.namespace)
    )
    rows = [
        (
            k.metadata.name,
            k.spec.scopes,
            k.spec.functions or ("*",),
            k.spec.expires_at,
            k.spec.expires_at.timestamp() <= clock.now(),
        )
        for k in found
    ]
    if output.is_data:
        print_data(
            output,
            [
                dict(zip(("name", "scopes", "functions", "expiresAt", "expired"), row, strict=True))
                for row in rows
            ],
        )
    else:
        print_table(
            ("NAME", "SCOPES", "FUNCTIONS", "EXPIRES"),
            ((n, ",".join(s), ",".join(f), f"{e} (expired)" if over else e) for n, s, f, e, over in rows),
        )


@keys.command()
def revoke(
    name: str, namespace: Namespace = None, kubeconfig: Kubeconfig = None, context: Context = None
) -> None:
    """Delete a key. Gateways refuse it as soon as their watch shows that."""
    from moorage.api.v1alpha1.functions import API_KEYS

    async def delete(client: "Client") -> None:
        key = await client.get(API_KEYS, checked_name(name), namespace or client.namespace)
        if key is None:
            raise MoorageError(f"there is no key {name} in the namespace {namespace or client.namespace}")
        await client.delete(API_KEYS, key)
        say(f"{key.key} revoked")

    with_cluster(kubeconfig, context, delete)
