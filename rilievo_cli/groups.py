"""Command groups that import a command only when it is run, which keeps start-up short."""

import importlib
import pkgutil
from typing import Any

import click

from rilievo.errors import RilievoError, translate_file_errors
from rilievo_cli.startup import pause_garbage_collection


class ModuleGroup(click.Group):
    """A group with one command per module of `package`: the module's attribute `command`."""

    def __init__(self, *args: Any, package: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.package = package

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(module.name for module in pkgutil.iter_modules(importlib.import_module(self.package).__path__))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        with pause_garbage_collection():
            command: click.Command = importlib.import_module(f"{self.package}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with translate_file_errors():
                return super().invoke(ctx)
        except RilievoError as error:
            raise click.ClickException(error.detail) from error
