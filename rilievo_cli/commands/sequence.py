"""`rilievo sequence`: converts videos to mesh sequences."""

from typing import Any

import click
from tqdm import tqdm

from rilievo.io.directories import PHOTO_SUFFIXES, VIDEO_SUFFIXES
from rilievo.schemas.sequences import SequenceOptions
from rilievo_cli.batch import Batch, Task, TaskResult, add_batch_options
from rilievo_cli.engine import open_engine

_FORMATS = {"npz": "npz", "glb": "glb", "csv": "csv"}
_PROGRESS_INTERVAL_S = 0.2


def _select_suffixes(params: dict[str, Any]) -> tuple[str, ...]:
    return PHOTO_SUFFIXES if params["together"] or params["by_folder"] else VIDEO_SUFFIXES


@click.command()
@add_batch_options("video", _select_suffixes, _FORMATS, SequenceOptions, together="the image frames of one video")
def command(batch: Batch, options: SequenceOptions, model: str | None) -> None:
    """Track and fit one face through each video.

    VIDEO is a file or a directory. No server is needed. An npz has the mesh, pose, blendshapes, gaze and time of
    every frame. A GLB plays in any glTF viewer, and a CSV has the format of Live Link Face.

    \b
    Examples:
      rilievo sequence talk.mp4 -o talk.glb
      rilievo sequence videos/ -o sequences/ --json
      rilievo sequence frames/ -o clip.npz --together --fps 25
    """
    engine, pack_sha256 = open_engine(model)
    is_video = _select_suffixes(click.get_current_context().params) == VIDEO_SUFFIXES

    from depth_service.pipelines.video import VideoPipeline

    def process_task(task: Task) -> TaskResult:
        pipeline = VideoPipeline(engine, task.read_files(), options, pack_sha256, is_video=is_video)
        with tqdm(total=pipeline.total_frames, unit="frame", leave=False, disable=len(batch.tasks) > 1 or None) as bar:
            while pipeline.advance(_PROGRESS_INTERVAL_S):
                bar.update(pipeline.fitter.frame_count - bar.n)
        animation, quality = pipeline.finish()
        counts = {"frames": len(animation.found), "found": int(animation.found.sum())}
        return TaskResult(animation.iter_chunks(options.format), quality, metadata=counts)

    batch.run(process_task)
