"""The shape from a selfie video against that from its best single frame, by the scan judge in ../shared.

python -m benchmarks.selfie_video

The clips are renders of the two real scans, turning to both sides, with pixel noise and motion blur, as H.264. The best
single frame is chosen afterwards, by its true error, from every fourth frame.
"""

from contextlib import suppress

import cv2
import numpy as np
import trimesh
from PIL import Image

from benchmarks.harness import import_judge, report_failures
from depth_service.pipelines.selfie_video import open_selfie_video, reconstruct_source
from rilievo.errors import BadFitError, NoFaceError
from rilievo.schemas.faces import FitOptions
from testkit.clips import add_noise, encode_video
from testkit.engines import get_shared_engine
from testkit.photos import encode_image
from testkit.requirements import SHARED
from testkit.scan_clips import SCANS, render_turn

scan_error = import_judge("scan_error").scan_error

YAWS, DISTANCE_MM = 40 * np.sin(np.linspace(0, 1.5 * np.pi, 48)), 420


def measure_errors(name, source):
    """Return the mean distance in mm and the normal error in radians of the mesh from `source`."""
    face = reconstruct_source(get_shared_engine().default, source, FitOptions(), texture=False).face
    mesh = trimesh.Trimesh(face.views[0].vertices, face.triangles, process=False)
    errors = scan_error(mesh, SHARED / "judges/pairs" / name / "face.npz")
    return errors.mean_mm, errors.normal_rad


def main():
    for name in SCANS:
        renders = enumerate(render_turn(name, YAWS, DISTANCE_MM))
        frames = list(add_noise(cv2.blur(frame, (7 if index % 4 == 2 else 1, 1)) for index, frame in renders))
        files = [("clip.mp4", encode_video(frames, preset="veryfast", crf="22"))]
        video = measure_errors(name, open_selfie_video(get_shared_engine(), files, FitOptions(), None))
        singles = []
        for frame in frames[::4]:
            with suppress(BadFitError, NoFaceError):
                singles.append(measure_errors(name, [encode_image(Image.fromarray(frame))]))
        for label, (error_mm, radians) in {"video": video, "best frame": min(singles), "first": singles[0]}.items():
            print(f"{name}, {label}: {error_mm:.2f} mm, {radians:.3f} rad")
        if video[0] >= min(singles)[0]:
            yield f"the video of {name} is no better than its best frame"


if __name__ == "__main__":
    report_failures(main())
