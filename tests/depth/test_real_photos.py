"""The built-in pack on real photos. Only the London subjects are in its training set."""

import subprocess
import sys
from itertools import pairwise, product

import numpy as np
import pytest

from depth_service.fitting.landmark_fit import compute_reprojection_error_mm
from rilievo.io.meshes.export import export_mesh
from rilievo.io.meshes.mesh import Mesh
from rilievo.schemas.faces import FitOptions
from testkit.fits import compute_aligned_error_mm, fit_photos, read_london_photos
from testkit.requirements import get_shared_path


def test_congress_portraits_give_plausible_and_distinct_shapes(engine):
    results = [fit_photos(path.read_bytes()) for path in sorted(get_shared_path("data/photos/congress").glob("*.jpg"))]
    faces, mean = [result.face.neutral for result in results], engine.default.pack.template.surface.mean
    assert len(faces) == 120
    assert max(compute_aligned_error_mm(face, mean) for face in faces) < 5
    assert np.mean([compute_aligned_error_mm(face, other) for face, other in pairwise(faces)]) > 1.3
    assert sum(bool(result.quality.issues) for result in results) <= 6


@pytest.mark.parametrize("detail", [True, False])
def test_london_photos_have_expected_yaw_and_low_reprojection_error(engine, detail):
    pipeline, options = engine.default, FitOptions(detail=detail)
    yaw_ranges = {"front": (-12, 12), "left_3quarter": (-65, -15), "right_3quarter": (15, 65)}
    model = pipeline.pack.full_landmark_model
    for case in product(range(detail, 72, 2), yaw_ranges, ("neutral", "smiling")):
        person, view, expression = case
        capture = pipeline.detect(read_london_photos(person, view, expression=expression), options, count_faces=False)
        fit, _ = pipeline.fit(capture, options)
        (min_yaw, max_yaw), landmarks = yaw_ranges[view], capture.observations[0].features.points
        assert min_yaw < fit.views[0].pose.euler_degrees[0] < max_yaw, case
        assert compute_reprojection_error_mm(model, fit.identity, fit.views[0], landmarks) < 3, case


def test_scan_error_is_within_documented_bounds(tmp_path):
    for path in get_shared_path("judges/pairs").glob("*/*.jpg"):
        face = fit_photos(path.read_bytes()).face
        file = export_mesh(Mesh(face.views[0].vertices, face.triangles), "ply", {})
        file.save(tmp_path / f"{path.parent.name}_{path.stem}.ply")
    command = [sys.executable, "-B", get_shared_path("judges/scan_error.py"), tmp_path, get_shared_path("judges/pairs")]
    summary = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1].split()
    assert float(summary[2]) < 1.15
    assert float(summary[-2]) < 0.2


def test_shape_is_invariant_to_camera_distance():
    paths = (get_shared_path(f"data/photos/zoom/{cm}cm.jpg") for cm in (30, 45, 60))
    near, *farther = (fit_photos(path.read_bytes()).face.neutral for path in paths)
    assert max(compute_aligned_error_mm(near, face) for face in farther) < 1.5


def test_smile_changes_expression_but_not_identity():
    for person in range(6):
        photos = (read_london_photos(person, "front", expression=name)[0] for name in ("neutral", "smiling"))
        resting, smiling = (fit_photos(photo).face for photo in photos)
        assert compute_aligned_error_mm(resting.neutral, smiling.neutral) < 1
        smile_mm = compute_aligned_error_mm(smiling.neutral, smiling.views[0].vertices)
        assert compute_aligned_error_mm(resting.neutral, resting.views[0].vertices) < smile_mm
