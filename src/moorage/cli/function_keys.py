"""`moorage function key`."""

import re
import secrets
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moorage import clock
from moorage.cli.completion import names_of
from moorage.cli.options import (
    AllNamespaces,
    Context,
    DryRun,
    Format,
    Kubeconfig,
    Namespace,
    Output,
    Yes,
    add_alias,
    confirm_at_a_terminal,
    kind_and_name,
    with_cluster,
)
from moorage.cli.output import print_columns, print_data, print_result, say, tell
from moorage.errors import InputError, MoorageError, quoted

if TYPE_CHECKING:
    from moorage.api.v1alpha1.api_keys import ApiKey
    from moorage.kube.client import Client

keys = typer.Typer(no_args_is_help=True, help="API keys. Each opens the functions of its namespace's team.")

Name = Annotated[str, typer.Argument(metavar="NAME", autocompletion=names_of("apikeys", namespaced=True))]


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
    from moorage.api.v1alpha1.api_keys import API_KEYS, KeyScope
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
    all_namespaces: AllNamespaces = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """List a namespace's keys."""
    from moorage.api.v1alpha1.api_keys import API_KEYS

    found = with_cluster(
        kubeconfig,
        context,
        lambda client: client.list(API_KEYS, "" if all_namespaces else namespace or client.namespace),
    )
    rows = [_fields(key) for key in found]
    print_result(
        output, rows, lambda rows: _print_keys(rows, with_namespace=all_namespaces or output.is_wide)
    )


@keys.command()
def get(
    name: Name,
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Show what a key opens, and until when. The key itself is not stored."""
    key = with_cluster(kubeconfig, context, lambda client: _find(client, namespace, name))
    print_result(output, _fields(key), lambda row: _print_keys([row], with_namespace=output.is_wide))


@keys.command()
def delete(
    name: Name,
    namespace: Namespace = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Revoke a key. Gateways refuse it as soon as their watch shows that."""
    from moorage.api.v1alpha1.api_keys import API_KEYS

    key = with_cluster(kubeconfig, context, lambda client: _find(client, namespace, name))
    if not dry_run:
        confirm_at_a_terminal(f"Revoke {key.key}? Its callers are refused from then on.", yes=yes)
        with_cluster(kubeconfig, context, lambda client: client.delete(API_KEYS, key))
    say(f"{key.key} {'would be ' if dry_run else ''}revoked")


add_alias(keys, "revoke", delete)


async def _find(client: "Client", namespace: str | None, text: str) -> "ApiKey":
    from moorage.api.v1alpha1.api_keys import API_KEYS

    _, name = kind_and_name(text, {"apikey": ("key",)})
    key = await client.get(API_KEYS, checked_name(name), namespace or client.namespace)
    if key is None:
        raise MoorageError(f"there is no key {name} in the namespace {namespace or client.namespace}")
    return key


def _fields(key: "ApiKey") -> dict[str, Any]:
    return {
        "namespace": key.metadata.namespace,
        "name": key.metadata.name,
        "scopes": key.spec.scopes,
        "functions": key.spec.functions or ("*",),
        "expiresAt": key.spec.expires_at,
        "expired": key.spec.expires_at.timestamp() <= clock.now(),
    }


def _print_keys(rows: list[dict[str, Any]], *, with_namespace: bool) -> None:
    cells = (
        (
            row["namespace"],
            row["name"],
            ",".join(row["scopes"]),
            ",".join(row["functions"]),
            f"{row['expiresAt']} (expired)" if row["expired"] else row["expiresAt"],
        )
        for row in rows
    )
    headers = ("NAMESPACE", "NAME", "SCOPES", "FUNCTIONS", "EXPIRES")
    print_columns(Format.TABLE, headers, cells, wide=[] if with_namespace else ["NAMESPACE"])
