"""The options that every batch command takes, and the execution of the batch that they describe."""

import functools
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
from pydantic import BaseModel

from rilievo.errors import RilievoError
from rilievo.server.memory import tune_heap
from rilievo_cli import options
from rilievo_cli.batch.planning import Grouping, Task, find_sources, plan_tasks
from rilievo_cli.batch.running import TaskResult, build_error_entry, format_inputs, map_parallel, print_status
from rilievo_cli.batch.saving import ResultWriter

_INPUT_PATH = click.Path(readable=False)  # An unreadable file fails only its own task.
_SUFFIX_ALIASES = {"tif": "tiff"}


@dataclass(frozen=True)
class Batch:
    """The planned tasks of one command, with its options. `unit` names one input in the progress bar."""

    tasks: list[Task]
    format: str
    threads: int | None
    unit: str
    overwrite: bool
    skip_existing: bool
    as_json: bool

    def run(self, process: Callable[[Task], TaskResult]) -> None:
        """Calls `process` on each task in a thread pool and writes the results. Exits with 1 if any task fails."""
        from depth_service.quality.messages import format_warnings

        writer = ResultWriter((file for task in self.tasks for file in task.inputs), overwrite=self.overwrite)

        def run_task(task: Task) -> dict[str, Any]:
            result = process(task)
            sidecars = {task.output.with_name(name): data for name, data in result.sidecars.items()}
            writer.save(files := {task.output: result.data, **sidecars})
            paths = {"inputs": list(map(str, task.inputs)), "outputs": list(map(str, files))}
            warnings = {"warnings": format_warnings(result.quality), "warning_codes": result.quality.codes}
            return {**paths, **warnings, **result.metadata}

        pending = [task for task in self.tasks if not (self.skip_existing and task.output.exists())]
        results, errors, skipped = [], [], len(self.tasks) - len(pending)
        for task, outcome in map_parallel(pending, run_task, threads=self.threads, unit=self.unit):
            if isinstance(outcome, RilievoError):
                errors.append(build_error_entry(task.inputs, outcome))
                print_status(f"Failed: {format_inputs(task.inputs)}: {outcome.detail}")
                continue
            results.append(outcome)
            for warning in outcome["warnings"]:
                print_status(f"Warning: {format_inputs(task.inputs)}: {warning}")
        if self.as_json:
            options.print_json({"results": results, "errors": errors, "skipped": skipped})
        elif len(self.tasks) > 1 or skipped:
            skipped_text = f", {skipped} skipped" if skipped else ""
            print_status(f"{len(results)} written, {len(errors)} failed{skipped_text}.")
        elif results:
            print_status(f"Wrote {', '.join(results[0]['outputs'])}")
        if errors:
            raise SystemExit(1)


def add_batch_options(
    unit: str,
    suffixes: Collection[str] | Callable[[dict[str, Any]], Collection[str]],
    formats: Mapping[str, str],
    route_options: type[BaseModel],
    *,
    together: str,
    group_formats: Mapping[str, str] | None = None,
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds the inputs, the batch options, a route's options and --model.

    The command receives a `Batch`, an instance of `route_options`, and the value of --model.

    Args:
        unit: The noun for one input, such as "photo".
        suffixes: The suffixes to search directories for, or a function that selects them from the parsed parameters.
        formats: The file extension of each output format. The first format is the default.
        route_options: The options model of the equivalent route.
        together: What a group of inputs represents, for the help of --together and --by-folder.
        group_formats: Replaces `formats` with --face all.
    """
    format_help = f"Default: from OUT's extension, else {next(iter(formats))}."
    add_options = options.combine_options(
        click.argument("inputs", nargs=-1, required=True, metavar=f"{unit.upper()}...", type=_INPUT_PATH),
        click.option("-o", "--output", metavar="OUT", required=True, help="An output file or directory."),
        click.option("--format", "requested", type=click.Choice(list(formats)), help=format_help),
        click.option("--together", is_flag=True, help=f"Treat all {unit}s as {together}."),
        click.option("--by-folder", is_flag=True, help=f"Treat each directory's {unit}s as {together}."),
        click.option("--overwrite", is_flag=True, help="Replace files in the directory OUT whose content differs."),
        click.option("--skip-existing", is_flag=True, help="Skip inputs whose output exists, to resume a run."),
        options.optional_threads_option,
        options.json_option,
        options.add_route_options(route_options, exclude=("format", "model")),
        options.model_option,
    )

    def wrap_command(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run_command(output: str, model: str | None, **params: Any) -> None:
            args = SimpleNamespace(**params)
            if args.together and args.by_folder:
                raise click.UsageError("Pass only one of --together and --by-folder.")
            if args.overwrite and args.skip_existing:
                raise click.UsageError("Pass only one of --overwrite and --skip-existing.")
            options.limit_library_threads()
            tune_heap()
            grouping: Grouping = "all" if args.together else "directory" if args.by_folder else "file"
            input_suffixes = suffixes(params) if callable(suffixes) else suffixes
            sources = find_sources(list(map(Path, args.inputs)), input_suffixes, grouping, Path(output))
            extensions = group_formats if group_formats and args.face == "all" else formats
            if file_format := _select_format(output, args.requested, extensions, len(sources)):
                tasks, overwrite = [Task(sources[0].files, Path(output))], True
            else:
                file_format = args.requested or next(iter(formats))
                tasks, overwrite = plan_tasks(Path(output), sources, extensions[file_format]), args.overwrite
            options.check_writable(tasks[0].output.parent)
            batch = Batch(tasks, file_format, args.threads, unit, overwrite, args.skip_existing, args.as_json)
            values = {name: value for name, value in params.items() if name in route_options.model_fields}
            command(batch, options.validate_options(route_options, format=file_format, **values), model)

        return add_options(run_command)

    return wrap_command


def _select_format(output: str, requested: str | None, formats: Mapping[str, str], result_count: int) -> str | None:
    """Returns the format that the file name `output` selects, or None if `output` names a directory."""
    suffix = Path(output).suffix[1:].lower()
    if output.endswith(("/", os.sep)) or Path(output).is_dir() or not suffix:
        return None
    matching = [name for name, extension in formats.items() if extension == _SUFFIX_ALIASES.get(suffix, suffix)]
    if not matching:
        extensions = ", ".join(f".{extension}" for extension in dict.fromkeys(formats.values()))
        raise click.UsageError(f"-o {output} must end in one of {extensions}, or in a slash for a directory.")
    if result_count > 1:
        raise click.UsageError(f"-o {output} is one file for {result_count} results. Use a directory or --together.")
    if requested and requested not in matching:
        raise click.UsageError(f"--format {requested} does not match the extension .{suffix}. Omit it, or rename OUT.")
    return requested or matching[0]
