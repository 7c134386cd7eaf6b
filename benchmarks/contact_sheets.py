"""Contact sheets for visual inspection, with one row for each photo and three for each video.

python -m benchmarks.contact_sheets OUTPUT_DIRECTORY [PHOTO_OR_VIDEO...]

A row has the image; the fit over it; the plain mesh from the front and the side; the textured mesh from the front and
the side; and the textured neutral mesh. A video's rows are the frames with the strongest blink, the widest jaw and the
largest turn. Without inputs, it renders one sheet for each of `SHEETS`, from ../shared.
"""

import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from depth_service.export.novel_view import render_view
from depth_service.geometry.cameras import Camera, Pose
from depth_service.geometry.rasterizer import rasterize_triangles
from depth_service.io.pyramid import RegionOfInterest
from depth_service.io.video import open_video
from depth_service.morphable_model.fitted_face import FaceView
from depth_service.pipelines.video import VideoPipeline
from rilievo.io.meshes.mesh import Mesh, compute_vertex_normals
from rilievo.schemas.blendshapes import BLENDSHAPE_NAMES
from rilievo.schemas.faces import FitOptions
from rilievo.schemas.sequences import MAX_FRAMES_PER_JOB, SequenceOptions
from testkit.engines import get_shared_engine
from testkit.overlays import merge_overlay
from testkit.requirements import SHARED

TILE_PX, SIDE_YAW_DEGREES = 240, 65
VIDEO_SUFFIXES = {".gif", ".mkv", ".mov", ".mp4", ".mpg", ".webm"}
# The videos, portraits and grey photos are in no pack's training data, but the London photos are.
SHEETS = {
    "video": [f"videos/{name}" for name in ("grid/bbaf2n.mpg", "grid/brbk7n.mpg", "intel/sorry.mkv")],
    "turned": [
        *(f"london/{name}_3quarter.jpg" for name in ("002/neutral_left", "006/smiling_right", "082/neutral_right")),
        *(f"photos/congress/{name}.jpg" for name in ("J000174", "P000604", "H000324")),
    ],
    "bearded": [f"photos/congress/{name}.jpg" for name in ("G000553", "G000551", "G000574", "J000288", "S000248")],
    "glasses": [f"photos/congress/{name}.jpg" for name in ("B001251", "F000455", "C001068", "M001137", "R000435")],
    "smiling": ["photos/astronaut.png", *(f"photos/congress/{name}.jpg" for name in ("S001185", "S001184", "C001080"))],
    "other": [
        "failing/eyes-closed.jpg",
        "failing/wide-edge.jpg",
        "photos/zoom/15cm.jpg",
        "photos/congress/W000822.jpg",
    ],
}


def render_tile(mesh, yaw_degrees):
    """Return the RGB view of `mesh`, without its empty margins."""
    margin_px = TILE_PX // 16
    pixels = render_view(mesh, yaw_degrees, 0, 0, TILE_PX + 2 * margin_px)
    return pixels[margin_px:-margin_px, margin_px:-margin_px, :3]


def render_row(image, view, neutral):
    """Return the RGB row of the `FaceView` `view` in `image`. `neutral` is the textured mesh without an expression."""
    left, top, right, bottom = view.box
    region = RegionOfInterest((left + right) / 2, (top + bottom) / 2, 1.2 * max(right - left, bottom - top))
    photo, to_tile = image.crop(region, TILE_PX), np.linalg.inv(region.to_image_matrix(TILE_PX))
    screen = np.c_[view.screen[:, :2] @ to_tile[:2, :2].T + to_tile[:2, 2], view.screen[:, 2]]
    raster = rasterize_triangles(screen, neutral.triangles, TILE_PX, TILE_PX, perspective=True)
    cosines = -compute_vertex_normals(view.vertices, neutral.triangles) @ view.pose.rotation[2:].T
    shaded = raster.interpolate(40 + cosines.clip(0) ** 2 * (130, 170, 215))
    overlay = np.where(raster.covered[..., None], 0.35 * photo + 0.65 * shaded, photo).astype(np.uint8)
    plain, textured = (Mesh(view.vertices, neutral.triangles, item) for item in (None, view.texture or neutral.texture))
    renders = [(mesh, yaw) for mesh in (plain, textured) for yaw in (0, SIDE_YAW_DEGREES)] + [(neutral, 0)]
    return cv2.hconcat([photo, overlay, *(render_tile(mesh, yaw) for mesh, yaw in renders)])


def render_photo_rows(path):
    result = get_shared_engine().default.reconstruct([path.read_bytes()], FitOptions(), texture=True)
    face, photo = result.face, result.capture.observations[0].photo
    yield render_row(photo, face.views[0], Mesh(face.neutral, face.triangles, face.texture))


def render_video_rows(path):
    data = path.read_bytes()
    animation, _ = VideoPipeline(get_shared_engine(), [(path.name, data)], SequenceOptions(format="glb")).finish()
    blinks, jaw = (animation.blendshapes[:, BLENDSHAPE_NAMES.index(name)] for name in ("eyeBlinkLeft", "jawOpen"))
    indices = {np.nanargmax(values) for values in (blinks, jaw, np.abs(animation.rotation[:, 0, 2]))}
    focal_px, _, *principal_point = animation.extras["camera"].tolist()
    camera = Camera(focal_px, *animation.extras["size"].tolist(), tuple(principal_point))
    rig = merge_overlay(animation.rig)
    for index, frame in enumerate(open_video(data, MAX_FRAMES_PER_JOB).frames):
        if index in indices:
            pose = Pose(animation.rotation[index], animation.translation[index])
            view = FaceView(rig.compute_vertices(animation.blendshapes[index]), pose, camera)
            yield render_row(frame.image, view, rig.mesh)


def write_sheet(output_path, input_paths):
    """Write the rows of the photos and videos at `input_paths` as one PNG."""
    renderers = (
        render_video_rows if path.suffix.lower() in VIDEO_SUFFIXES else render_photo_rows for path in input_paths
    )
    rows = [row for render_rows, path in zip(renderers, input_paths, strict=True) for row in render_rows(path)]
    Image.fromarray(np.vstack(rows)).save(output_path)
    print(output_path)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    output_directory, inputs = Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]]
    output_directory.mkdir(parents=True, exist_ok=True)
    defaults = {name: [SHARED / "data" / path for path in paths] for name, paths in SHEETS.items()}
    for name, paths in ({"inputs": inputs} if inputs else defaults).items():
        write_sheet(output_directory / f"{name}.png", paths)
