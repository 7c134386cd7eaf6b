"""The options that the gallery commands share."""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import click

import rilievo
from rilievo.schemas.captures import CaptureOptions, PersonCheckOptions
from rilievo.schemas.scans import DepthCamera
from rilievo_cli import options
from rilievo_cli.captures import CaptureReadOptions, Kind
from rilievo_cli.startup import pause_garbage_collection, prepare_kernel_loading


def add_client_options(command: Callable[..., None], *, uses_galleries: bool = True) -> Callable[..., None]:
    """Adds --url and --json, and gives the command a client as its first argument."""

    @click.option("--url", envvar="RILIEVO_URL", show_envvar=True, help="Server URL. The key is RILIEVO_API_KEY.")
    @options.json_option
    @functools.wraps(command)
    def run_with_client(url: str | None, **kwargs: Any) -> None:
        options.limit_library_threads()
        with _create_client(url, uses_galleries=uses_galleries) as client:
            command(client, **kwargs)

    return run_with_client


def _create_client(url: str | None, *, uses_galleries: bool) -> "rilievo.Client":
    if url:
        return rilievo.Client(url)

    with pause_garbage_collection():
        from rilievo.settings import load_settings
        from rilievo_cli.local import Local

        if uses_galleries:
            prepare_kernel_loading()
            importlib.import_module("signature_service.app")  # `Local` would import it with the collector enabled
        return Local(load_settings().data_dir, run_jobs=False)


def add_capture_options(
    command: Callable[..., None], model: type[CaptureOptions] = CaptureOptions
) -> Callable[..., None]:
    """Adds the options that control how captures are read, and passes them to the command as `read_options`."""

    @click.option("--as", "kind", type=click.Choice(get_args(Kind)), help="Default: by each file's extension.")
    @click.option("--together", is_flag=True, help="Treat all of a person's files as one capture.")
    @click.option("--topology", type=options.INPUT_FILE, help="A mesh that defines the triangles of vertex-only files.")
    @options.add_route_options(model)
    @options.add_route_options(PersonCheckOptions)
    @options.threads_option
    @functools.wraps(command)
    def run_with_options(*client: Any, kind: Kind | None, together: bool, topology: Path | None, **kwargs: Any) -> None:
        values = {name: kwargs.pop(name) for name in ("face", *DepthCamera.model_fields)}
        keywords = {"topology": topology, **options.validate_options(model, **values).model_dump()}
        if kwargs.pop("check_person") is False:  # the default is omitted, because idempotency keys depend on `keywords`
            keywords["check_person"] = False
        command(*client, read_options=CaptureReadOptions(kind, together, keywords), **kwargs)

    return run_with_options
