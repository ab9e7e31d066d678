import asyncio
import importlib
import importlib.util
import secrets
import signal
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from surerun import AsyncClient, Invalid
from surerun_cli.commands.apply import read_file, report, submit
from surerun_cli.commands.conventions import connect, json_option
from surerun_cli.commands.importing import Choice, as_source, import_options, without_generated_lines
from surerun_cli.importing import yaml_core
from surerun_cli.render.output import print_json, print_table, remark, say

if TYPE_CHECKING:
    from surerun.functions import FunctionTool

_SECRET_VARIABLE = "SURERUN_TOOL_SECRET"
_STALE_VIEW_SECONDS = 1


@click.group()
def tools() -> None:
    """List tools, import them from OpenAPI or MCP, and serve Python functions."""


@tools.command("list")
@json_option
def list_(as_json: bool) -> None:
    """List the tenant's tools."""
    specs = [definition.spec for definition in connect().definitions("Tool")]
    if as_json:
        print_json({"tools": specs})
    else:
        rows = [(spec["name"], spec["effect"], _address(spec)) for spec in specs]
        print_table(("NAME", "EFFECT", "REACHED AT"), rows, empty="There are no tools. `surerun apply` defines them.")


@tools.command("import")
@click.argument("file", required=False)
@click.option("--mcp", "url", metavar="URL", help="An MCP server that speaks streamable HTTP.")
@click.option("--bearer-env", metavar="VARIABLE", help="With --mcp: holds its bearer token.")
@click.option("--header-env", type=(str, str), metavar="HEADER VARIABLE", multiple=True, help="With --mcp.")
@click.option("--command", metavar="NAME", help="An MCP server that the operator lists in SURERUN_MCP_COMMANDS.")
@click.option("--secret-env", metavar="VARIABLE", multiple=True, help="With --command: a variable that it gets.")
@import_options
@click.option("--apply", "applies", is_flag=True, help="Apply the definitions, instead of printing them.")
@json_option
def import_(
    file: str | None,
    url: str | None,
    bearer_env: str | None,
    header_env: tuple[tuple[str, str], ...],
    command: str | None,
    secret_env: tuple[str, ...],
    applies: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Print definitions for the operations in an OpenAPI FILE, or for the tools of an MCP server."""
    choice, auth = Choice(**options), _given(bearer_env=bearer_env, header_env=dict(header_env))
    server = _given(url=url, auth=auth, command=command, secrets_env=list(secret_env))
    if bool(file) == bool(server) or (server and choice.base_url):
        raise click.UsageError("Give an OpenAPI FILE, or else --mcp or --command, each with its own options.")
    if file:
        if (imported := choice.from_openapi(read_file(file))) is None:
            raise Invalid(f"{file} is not an OpenAPI file: it has no `openapi` key at its top.")
    else:
        from surerun_cli.importing import mcp

        offered = connect().discover_tools(server)
        imported = choice.among(mcp.candidates(server, offered))
        imported.notes += mcp.untrusted(offered, imported.definitions)
    source = as_source(imported, file or "the server")
    if applies:
        submit([source], dry_run=False, as_json=as_json)
    elif as_json:
        print_json({"tools": imported.definitions, "variables": sorted(imported.variables), "notes": imported.notes})
    else:
        click.echo(source.text.encode(), nl=False)  # YAML escapes control characters itself


@tools.command()
@click.argument("module", metavar="MODULE_OR_FILE")
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="The port on loopback. By default, a free one.")
@json_option
def serve(module: str, port: int, as_json: bool) -> None:
    """Serve the functions that have `@surerun.tool`, and apply their definitions. Ctrl-C stops.

    Only a tool gateway on this machine can call them: it alone gets the secret that is made up at each start.
    """
    from surerun.functions import tools_in

    if not (found := tools_in(_load(module))):
        raise Invalid(f"{module} has no tools. Put `@surerun.tool` above a function.")
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(("127.0.0.1", port))
        except OSError as error:
            raise click.ClickException(f"Cannot listen on port {port}: {error.strerror}.") from None
        asyncio.run(_serve(module, found, listener, reused=bool(port), as_json=as_json))


async def _serve(
    module: str, found: list["FunctionTool"], listener: socket.socket, *, reused: bool, as_json: bool
) -> None:
    from surerun.function_server import serving

    url, secret = f"http://127.0.0.1:{listener.getsockname()[1]}", secrets.token_urlsafe(32)
    text = yaml_core.dump(tool.definition(url, _SECRET_VARIABLE) for tool in found)
    async with AsyncClient() as client:
        try:
            result = await client.apply(text, filename=f"<{module}'s tools>", environment={_SECRET_VARIABLE: secret})
        except Invalid as error:
            raise Invalid(without_generated_lines(str(error))) from None
    # A gateway that still has the last secret must meet a closed port, which it tries again, and not a refusal.
    await asyncio.sleep(_STALE_VIEW_SECONDS if reused else 0)
    stop = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop.set)
    async with serving(found, secret, listener):
        if as_json:
            print_json({"url": url, **result.to_json()}, indent=None)
        else:
            report(result, dry_run=False)
            say(f"\nServing {', '.join(tool.name for tool in found)} at {url}. Ctrl-C stops.")
        await stop.wait()
        remark("Stopping, once the calls under way have ended.")


def _load(module: str) -> dict[str, Any]:
    if not module.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        try:
            return vars(importlib.import_module(module))
        except (ModuleNotFoundError, TypeError, ValueError) as error:
            if "/" in module or f"{module}.".startswith(f"{getattr(error, 'name', None)}."):
                raise Invalid(f"There is no module named {module}. Give a module's name, or a .py file.") from None
            raise
    path = Path(module).resolve()
    if not path.is_file():
        raise Invalid(f"There is no file {module}.")
    sys.path.insert(0, str(path.parent))
    name = f"{path.stem}_tools" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    loaded = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return vars(loaded)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _address(spec: dict[str, Any]) -> str:
    if http := spec.get("http"):
        return f"{http['method']} {http['url'].rstrip('/') + http['path'] if 'path' in http else http['url']}"
    return f"MCP {spec['mcp'].get('url') or spec['mcp']['command']}"
