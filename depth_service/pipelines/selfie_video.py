"""One mesh from a video of a turning head: its key frames are fitted together, as several photos are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from depth_service.detection.observations import Capture
from depth_service.pipelines.engine import Engine
from depth_service.pipelines.photos import PhotoPipeline, Reconstruction
from depth_service.pipelines.video import VideoPipeline
from depth_service.quality.video import assess_head_turn
from rilievo.errors import BadFitError
from rilievo.io.bundles import NamedFile
from rilievo.schemas.faces import FitOptions, reject_all_faces
from rilievo.schemas.sequences import MAX_FRAMES_PER_REQUEST, SequenceOptions

# The image files of one subject, or the result of `open_selfie_video`.
FaceSource: TypeAlias = Sequence[bytes] | VideoPipeline
_TRACKING_OPTIONS = {"face", "focal_px", "cx", "cy"}


def open_selfie_video(
    engine: Engine, files: Sequence[NamedFile], options: FitOptions, sha256: str | None
) -> VideoPipeline:
    """Open the one video in `files` for `reconstruct_source`."""
    reject_all_faces(options.face, "a video")
    tracking_options = SequenceOptions(**options.model_dump(include=_TRACKING_OPTIONS))
    # A method may imply another pack than `sha256`, and with it another landmark network.
    pack_sha256 = engine.get_pipeline(sha256, options.method).pack.sha256
    return VideoPipeline(
        engine, files, tracking_options, pack_sha256, max_frames=MAX_FRAMES_PER_REQUEST, for_shape=True
    )


def reconstruct_source(
    pipeline: PhotoPipeline, source: FaceSource, options: FitOptions, **flags: bool
) -> Reconstruction:
    """Run `pipeline.reconstruct` with `flags` on photos, or on the key frames of a video, most frontal first."""
    if not isinstance(source, VideoPipeline):
        return pipeline.reconstruct(source, options, **flags)
    source.advance()
    frontal, *others = source.fitter.detect_key_frames()
    frontal = replace(frontal, face_count=source.foreground_face_count)
    focal_px = source.fitter.scale_focal_px(frontal.photo, options.focal_px)

    def reconstruct(capture: Capture, *, detail: bool) -> Reconstruction:
        # The tracker has kept to one person.
        update = {"check_person": False, "detail": detail, "focal_px": focal_px}
        return pipeline.reconstruct(capture, options.model_copy(update=update), **flags)

    try:
        # Between compressed frames a few degrees apart, the stereo displacement is mostly noise.
        result = reconstruct(Capture([frontal, *others]), detail=options.detail and not others)
    except BadFitError:  # a turned frame may fail, and the most frontal one is sufficient
        result = reconstruct(Capture([frontal]), detail=options.detail)
    turn_issues = assess_head_turn([view.pose for view in result.face.views])
    issues = [*source.stream_issues, *result.quality.select_issues(frontal.input_index), *turn_issues]
    return replace(result, quality=replace(result.quality, issues=issues), is_video=True)
