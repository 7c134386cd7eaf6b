"""Options, parameter types and output helpers that the commands share."""

import functools
import json
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from pydantic import BaseModel, ValidationError

from rilievo.server.cores import count_usable_cores

if TYPE_CHECKING:
    from rilievo.io.packs import Pack

Command = TypeVar("Command", bound=Callable[..., Any])
Model = TypeVar("Model", bound=BaseModel)

DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
INPUT_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
PLOT_SUFFIXES = (".png", ".svg", ".pdf")

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")
_CLICK_TYPES = {"integer": click.INT, "number": click.FLOAT, "string": click.STRING}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON on standard output.")
model_option = click.option("--model", metavar="PACK", help="A pack file, or the name of a built-in pack.")


def print_json(value: Any) -> None:
    """Prints `value`, which may contain pydantic models, as one line of JSON."""
    click.echo(json.dumps(value, default=lambda model: model.model_dump(mode="json")))


def print_result(as_json: bool, value: Any, text: str) -> None:
    """Prints `value` as JSON if `as_json` is set, and otherwise `text`."""
    if as_json:
        print_json(value)
    else:
        click.echo(text)


def check_writable(directory: Path) -> None:
    """Raises `click.UsageError` unless `directory` can be written to or created. Call it before any slow work."""
    nearest = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise click.UsageError(f"{nearest} is not a directory that can be written to.")


def combine_options(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Returns one decorator that is equivalent to stacking the decorators `options` in the given order."""
    return lambda command: functools.reduce(lambda decorated, option: option(decorated), reversed(options), command)


def limit_library_threads() -> None:
    """Limits BLAS, OpenMP and OpenCV to one thread, since tasks run in parallel. Call it before importing NumPy."""
    for variable in _THREAD_VARIABLES:
        os.environ.setdefault(variable, "1")


def _count_cores() -> int:
    limit_library_threads()  # Counting may import NumPy, and click evaluates defaults before the command runs.
    return count_usable_cores()


_create_threads_option = functools.partial(
    click.option, "--threads", type=click.IntRange(1, 256), help="Default: all CPUs."
)
threads_option = _create_threads_option(default=_count_cores)
# For `map_parallel`, which counts the CPUs only if there are several items, because counting imports joblib.
optional_threads_option = _create_threads_option()


def load_pack(name: str) -> "Pack":
    """Loads the pack file at the path `name` or, if there is no such file, the built-in pack of that name."""
    from rilievo.io.packs import list_builtin_paths, load_builtin_pack, read_pack

    if Path(name).is_file():
        return read_pack(Path(name).read_bytes())
    if name not in (builtin_names := list_builtin_paths()):
        raise click.UsageError(f"--model {name} is neither a file nor a built-in pack ({', '.join(builtin_names)}).")
    return load_builtin_pack(name)


def add_route_options(model: type[BaseModel], *, exclude: Collection[str] = ()) -> Callable[[Command], Command]:
    """Adds one option for each field of `model`, a route's options, so that the command and the route stay the same.

    `validate_options` converts the parsed values to the model.
    """
    schemas = model.model_json_schema()["properties"]
    return combine_options(*(_create_option(name, schema) for name, schema in schemas.items() if name not in exclude))


def _create_option(field_name: str, schema: dict[str, Any]) -> Callable[[Command], Command]:
    variants = [variant for variant in schema.get("anyOf", [{}]) if variant.get("type") != "null"]
    name, schema = field_name.replace("_", "-"), schema | (variants[0] if len(variants) == 1 else {"type": "string"})
    default = schema.get("default")
    help_text = schema.get("description", "")
    if schema["type"] == "boolean":
        help_text += f"  [default: {'on' if default else 'off'}]"
        return click.option(f"--{name}/--no-{name}", default=None, help=help_text.strip())
    help_text += "" if default is None else f"  [default: {default}]"
    value_type = click.Choice(schema["enum"]) if "enum" in schema else _CLICK_TYPES[schema["type"]]
    return click.option(f"--{name}", type=value_type, help=help_text.strip())


def validate_options(model: type[Model], **values: Any) -> Model:
    """Builds `model` from the values that are not None. Raises `click.UsageError` naming the first invalid option."""
    try:
        return model(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        first_error = error.errors()[0]
        option = f"--{str(first_error['loc'][0]).replace('_', '-')}: " if first_error["loc"] else ""
        raise click.UsageError(f"{option}{first_error['msg']}.") from error
