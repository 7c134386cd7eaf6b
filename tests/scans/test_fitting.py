"""Accuracy, warnings and rejections of the scan fitter."""

import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree

from depth_service.geometry.points import compute_triangle_areas, sample_surface
from depth_service.io.scans import read_scan
from depth_service.quality.scans import assess_scan_quality, find_scan_gallery_issue
from rilievo.errors import BadFitError
from rilievo.io.meshes.mesh import Mesh
from rilievo.schemas.scans import DepthCamera
from testkit.fits import compute_distance_mm
from testkit.requirements import get_shared_path
from testkit.scans import fit_scan, generate_face
from testkit.sensors import MM_PER_UNIT
from training.source_scans import ScanDefects, sample_transform, simulate_scan


def fit_in_random_pose(scan, rng):
    """Return the fit of the randomly transformed scan, and its vertices mapped back to the scan's original frame."""
    transform = sample_transform(rng)
    fit = fit_scan(Mesh(transform.to_scan(scan.vertices), scan.triangles))
    return fit, transform.to_head(fit.transform.to_scan(fit.vertices))


@pytest.mark.parametrize("seed", range(100, 108))
def test_defective_scan_fits_close_to_ground_truth(seed):
    rng, expected = np.random.default_rng(seed), generate_face(seed, expression_std=0.7 * (seed % 2))
    _, vertices = fit_in_random_pose(simulate_scan(expected, ScanDefects.sample(rng), rng), rng)
    assert compute_distance_mm(vertices, expected.vertices) < 1.5


@pytest.mark.parametrize("name", MM_PER_UNIT)
def test_real_scan_fit_is_invariant_to_pose(name):
    scan = read_scan(get_shared_path(f"data/scans/{name}").read_bytes(), name, DepthCamera())
    scan, rng = Mesh(MM_PER_UNIT[name] * scan.vertices, scan.triangles), np.random.default_rng(0)
    (fit, first), (_, second) = fit_in_random_pose(scan, rng), fit_in_random_pose(scan, rng)
    dense = KDTree(sample_surface(scan, compute_triangle_areas(scan), 400_000))
    assert np.median(dense.query(first)[0]) < 0.5
    assert fit.metrics.residual_mm < 0.2
    assert assess_scan_quality(fit.metrics) == []
    assert compute_distance_mm(first, second) < 1


def test_reversed_triangle_winding_fits():
    expected = generate_face(1)
    _, vertices = fit_in_random_pose(Mesh(expected.vertices, expected.triangles[:, ::-1]), np.random.default_rng(0))
    assert compute_distance_mm(vertices, expected.vertices) < 1


def test_half_a_face_fits_with_a_warning():
    expected = generate_face(2)
    half = Mesh(expected.vertices, expected.triangles[(expected.vertices[expected.triangles, 0] < 6).all(axis=1)])
    fit = fit_scan(Mesh(sample_surface(half, compute_triangle_areas(half), 20_000), half.triangles[:0]))
    assert assess_scan_quality(fit.metrics)[0].code == "low_coverage"


def make_invalid_scans():
    sphere, rng, head = trimesh.creation.icosphere(4), np.random.default_rng(0), generate_face(3)
    radii = 1 + 0.04 * np.sin(sphere.vertices @ rng.normal(0, 5, (3, 10))).sum(axis=1, keepdims=True)
    box, no_triangles = trimesh.creation.box((150, 200, 180)), head.triangles[:0]
    points = sample_surface(head, compute_triangle_areas(head), 20_000)
    return {
        "lump": Mesh(sphere.vertices * (75, 110, 95) * radii, sphere.faces),
        "box": Mesh(box.vertices, box.faces),
        "gaussian cloud": Mesh(rng.normal(0, 40, (10_000, 3)), no_triangles),
        "line": Mesh(np.arange(3000.0).reshape(-1, 3), no_triangles),
        "point": Mesh(np.ones((500, 3)), no_triangles),
        "empty": Mesh(np.empty((0, 3)), no_triangles),
        "noseless": Mesh(points[np.linalg.norm(points, axis=1) > 26], no_triangles),
    }


@pytest.mark.parametrize("kind", ["lump", "box", "gaussian cloud", "line", "point", "empty", "noseless"])
def test_scan_without_a_complete_face_raises_bad_fit(kind):
    with pytest.raises(BadFitError, match="face"):
        fit_scan(make_invalid_scans()[kind])


def test_points_in_front_of_the_fit_give_a_warning():
    face = generate_face(3)
    points = sample_surface(face, compute_triangle_areas(face), 40_000)
    occluder = points[(points[:, 1] < -25) & (points[:, 0] > 0)][::3] + np.array([0, 0, 8])
    plain, occluded = (fit_scan(Mesh(cloud, face.triangles[:0])) for cloud in (points, np.r_[points, occluder]))
    assert assess_scan_quality(plain.metrics) == []
    assert find_scan_gallery_issue(occluded.metrics).code == "cluttered_scan"
