"""`rilievo serve`: runs the whole server in one process, or one role of it."""

import os
import shlex
from functools import partial
from typing import TYPE_CHECKING

import click

from rilievo.errors import SetupError
from rilievo_cli.options import limit_library_threads
from rilievo_cli.services import create_service_app
from rilievo_cli.startup import pause_garbage_collection

if TYPE_CHECKING:
    from fastapi import FastAPI

    from rilievo.settings import Settings

_SERVICES = ("depth", "signature")


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="0.0.0.0 lets other machines connect.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 selects a free port.")
@click.option("--role", type=click.Choice(["gateway", *_SERVICES, "worker"]), help="Run only this service.")
def command(host: str, port: int, role: str | None) -> None:
    """Run the server, or one of its services.

    Settings are RILIEVO_* variables, which docs/operations.md lists. The first start generates the API key and the
    encryption key and stores them in the data directory. With --role, no key is generated.

    \b
    Examples:
      rilievo serve --port 8080
      rilievo serve --role depth --host 0.0.0.0
    """
    limit_library_threads()  # Must precede the imports below, which load NumPy.

    from rilievo.server import runner as server
    from rilievo.server.logs import configure_json_logging
    from rilievo.settings import load_settings, load_standalone_settings

    settings = load_settings() if role else load_standalone_settings()
    if role and settings.service_key is None:
        raise SetupError("--role requires RILIEVO_SERVICE_KEY. Set the same value for every service.")
    configure_json_logging(settings.log_level)
    with server.bind_socket(host, port) as listener:
        url, app = _format_url(host, listener.getsockname()[1]), _create_app(role, settings)

        def on_ready() -> None:
            click.echo(f"Rilievo's {role} is ready at {url}" if role else _format_startup_message(app, url, settings))

        server.run_server(app, listener, on_ready)


@pause_garbage_collection()
def _create_app(role: str | None, settings: "Settings") -> "FastAPI":
    if role in _SERVICES:
        return create_service_app(role, settings)

    from gateway import app, worker_app

    if role == "worker":
        return worker_app.create_app(settings)
    embedded = {} if role else {name: partial(_create_app, name) for name in _SERVICES}
    return app.create_app(settings, embedded, run_jobs=not role)


def _format_url(host: str, port: int) -> str:
    client_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{client_host}]:{port}" if ":" in client_host else f"http://{client_host}:{port}"


def _format_startup_message(app: "FastAPI", url: str, settings: "Settings") -> str:
    """Returns the start-up message. It gives the API key's location and never its value, since it may be logged."""
    from gateway.api.sign_in import TICKET_TTL_S, build_sign_in_link
    from rilievo.settings import get_secrets_directory

    key_file = shlex.quote(str(get_secrets_directory(settings) / "api_key"))
    key = "$RILIEVO_API_KEY" if os.environ.get("RILIEVO_API_KEY") else f"$(cat {key_file})"
    return (
        f"Rilievo is ready at {url}\n"
        f"This link signs you in to the page, once, within {TICKET_TTL_S // 60} minutes:\n"
        f"  {build_sign_in_link(app, url)}\n"
        f"Try the API at {url}/docs, or:\n"
        f'  KEY="{key}"\n'
        f'  curl -H "Authorization: Bearer $KEY" -F image=@photo.jpg {url}/v1/mesh -o face.glb'
    )
