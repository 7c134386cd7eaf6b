"""The entry point. Each command is a module of `rilievo_cli.commands`."""

import atexit
import gc

import click

from rilievo import __version__
from rilievo_cli.groups import ModuleGroup


@click.group(cls=ModuleGroup, package="rilievo_cli.commands", context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Compute depth maps and meshes from photos of faces, and identify people from mesh sequences."""
    atexit.register(gc.freeze)  # the interpreter's final collections would take a tenth of a short command's time
