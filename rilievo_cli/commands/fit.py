"""`rilievo fit`: fits the template to raw scans."""

from typing import Any

import click

from rilievo.errors import InvalidRequestError
from rilievo.io.directories import DEPTH_IMAGE_SUFFIXES, SCAN_SUFFIXES
from rilievo.schemas.scans import COVERAGE_HEADER, RESIDUAL_HEADER, ScanOptions
from rilievo_cli.batch import Batch, Task, TaskResult, add_batch_options
from rilievo_cli.engine import open_engine


def _select_suffixes(params: dict[str, Any]) -> tuple[str, ...]:
    """Images are inputs (depth images) only if --fx is set; otherwise they are the scans' textures."""
    return DEPTH_IMAGE_SUFFIXES if params["fx"] else SCAN_SUFFIXES


@click.command()
@add_batch_options("scan", _select_suffixes, {"npz": "npz", "ply": "ply"}, ScanOptions, together="one sequence")
def command(batch: Batch, options: ScanOptions, model: str | None) -> None:
    """Fit the template to each raw scan or point cloud.

    SCAN is a file or a directory, in any units and orientation. No server is needed. The output mirrors the input
    tree, so a dataset with one directory per person can then be passed to `rilievo evaluate identity`.

    \b
    Examples:
      rilievo fit head.obj -o head.ply --frame scan
      rilievo fit BU-3DFE/ -o fitted/ --json
      rilievo fit BU-4DFE/ -o fitted/ --by-folder
      rilievo fit depth.png -o head.npz --fx 570
    """
    if batch.format == "ply" and any(len(task.inputs) > 1 for task in batch.tasks):
        raise click.UsageError("A PLY file holds one mesh. Use --format npz, or fit each scan separately.")
    engine, pack_sha256 = open_engine(model)

    from depth_service.export.scans import encode_scan_fits

    pipeline = engine.get_scan_pipeline(pack_sha256)

    def process_task(task: Task) -> TaskResult:
        fits, quality = pipeline.fit_scans(task.read_files(), options)
        file = encode_scan_fits(pipeline.pack, fits, quality, options)
        if file.extension != batch.format:
            raise InvalidRequestError("The zip holds several scans, and a PLY file holds one mesh. Use --format npz.")
        residual_mm, coverage = float(file.headers[RESIDUAL_HEADER]), float(file.headers[COVERAGE_HEADER])
        return TaskResult(file.data, quality, metadata={"residual_mm": residual_mm, "coverage": coverage})

    batch.run(process_task)
