"""`rilievo depth`: converts photos to depth maps."""

import click

from rilievo.io.directories import PHOTO_SUFFIXES
from rilievo.io.files import parse_map_headers
from rilievo.schemas.faces import PhotoToDepthOptions
from rilievo_cli.batch import Batch, Task, TaskResult, add_batch_options
from rilievo_cli.engine import open_engine

_FORMATS = {"png": "png", "npy": "npy", "tiff": "tiff", "preview": "png"}


@click.command()
@add_batch_options("photo", PHOTO_SUFFIXES, _FORMATS, PhotoToDepthOptions, together="one person")
def command(batch: Batch, options: PhotoToDepthOptions, model: str | None) -> None:
    """Compute a depth map of the face in each photo.

    PHOTO is a file or a directory. No server is needed. PNG output is 16-bit: z = offset + 0.1 mm x value, where the
    offset is stored in the file and 0 means no face. npy and TIFF contain millimetres, with NaN outside the face.
    `preview` is a colour image for viewing.

    \b
    Examples:
      rilievo depth ada.jpg -o ada.npy
      rilievo depth ada.jpg -o preview.png --format preview --view crop
      rilievo depth photos/ -o maps/ --view frontal --json
      rilievo depth team.jpg --face all -o team.npy
    """
    engine, pack_sha256 = open_engine(model)

    from depth_service.export.maps import encode_depth_map
    from depth_service.pipelines.groups import reconstruct_surface

    def process_task(task: Task) -> TaskResult:
        photos = [path.read_bytes() for path in task.inputs]
        surface, quality = reconstruct_surface(engine.get_pipeline(pack_sha256, options.method), photos, options)
        file = encode_depth_map(surface, options)
        return TaskResult(file.data, quality, metadata=parse_map_headers(file.headers))

    batch.run(process_task)
