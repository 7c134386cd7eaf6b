"""Fitting of noisy point clouds, rejection of scans without a face, and neighbourhood queries."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from depth_service.fitting.scans.search import FaceSearch
from depth_service.geometry.neighbourhoods import compute_protrusions, find_inliers, select_within
from depth_service.geometry.points import compute_triangle_areas, sample_surface
from depth_service.quality.scans import assess_scan_quality, find_scan_gallery_issue
from rilievo.errors import BadFitError
from rilievo.io.archives import write_npy
from rilievo.io.meshes.mesh import Mesh
from rilievo.schemas.scans import DepthCamera
from testkit.fits import compute_distance_mm
from testkit.requirements import get_shared_path
from testkit.scans import fit_scan, generate_face, get_scan_pipeline
from testkit.sensors import NO_TRIANGLES, REAL_SCANS, capture_phone_cloud, load_real_head, make_faceless_scans


@pytest.mark.parametrize("seed", range(8))
def test_noisy_phone_cloud_fits(seed):
    head, rng = load_real_head(REAL_SCANS[seed % 2]), np.random.default_rng(900 + seed)
    cloud, expected = capture_phone_cloud(*head, rng, torso=bool(seed & 2), wall=bool(seed & 4))
    fit = fit_scan(cloud)
    assert 1000 * compute_distance_mm(fit.transform.to_scan(fit.vertices), expected) < 3


def test_dense_noisy_cloud_fits_without_a_warning_but_cannot_be_enrolled():
    mesh, rng = generate_face(20), np.random.default_rng(0)
    points = sample_surface(mesh, compute_triangle_areas(mesh), 30_000)
    points[:, 2] += rng.normal(0, 2.3, len(points))
    fit = fit_scan(Mesh(points, NO_TRIANGLES))
    assert compute_distance_mm(fit.transform.to_scan(fit.vertices), mesh.vertices) < 3
    assert (assess_scan_quality(fit.metrics), find_scan_gallery_issue(fit.metrics).code) == ([], "noisy_scan")


@pytest.mark.parametrize("seed", range(900, 903))
@pytest.mark.parametrize("shape", ["noisy lump", "terrain"])
def test_noisy_faceless_cloud_is_rejected(shape, seed):
    with pytest.raises(BadFitError, match="face"):
        fit_scan(make_faceless_scans(np.random.default_rng(seed))[shape])


def test_faceless_scan_returns_bad_fit(api):
    response = api.post("/v1/fits", content=get_shared_path("data/failing/faceless-scan.ply").read_bytes())
    assert response.json()["code"] == "bad_fit"


@pytest.mark.parametrize("pattern", ["F..........", ".........."])
def test_scans_after_ten_failures_are_searched_at_one_scale_and_faces_still_fit(monkeypatch, pattern):
    mesh, search, searches = generate_face(21), FaceSearch.find_hypotheses, []
    monkeypatch.setattr(FaceSearch, "find_hypotheses", lambda *arguments: searches.append(1) or search(*arguments))
    files = {"F": write_npy(mesh.vertices), ".": write_npy(np.random.default_rng(0).normal(0, 40, (300, 3)))}

    def fit_request(kinds):
        searches.clear()
        uploads = [(f"{index}.npy", files[kind]) for index, kind in enumerate(kinds)]
        return get_scan_pipeline().fit_scans(uploads, DepthCamera())

    fit_request(pattern + "F")
    initial_count, kinds = len(searches), pattern + "F" + "....F" * 2
    fits, quality = fit_request(kinds)
    assert len(searches) == initial_count + 10
    assert [fit is not None for fit in fits] == [kind == "F" for kind in kinds]
    assert quality.codes[-1] == "no_face_at_scale"


@pytest.mark.parametrize("seed", range(3))
def test_grid_neighbourhoods_match_a_kd_tree(seed):
    points = np.random.default_rng(seed).normal(0, (30, 20, 4), (1500, 3))
    neighbours = KDTree(points).query_ball_point(points, 9, return_sorted=True)
    assert find_inliers(points, 9.0, 4).tolist() == [len(indices) > 4 for indices in neighbours]
    assert select_within(points, points[0], 9.0).tolist() == points[neighbours[0]].tolist()
    expected = np.zeros_like(points)
    for index, indices in enumerate(neighbours):
        offset = points[index] - points[indices].mean(axis=0)
        if len(indices) >= 12 and np.linalg.norm(offset) > 1:
            thickness = np.sqrt(np.linalg.eigvalsh(np.cov(points[indices].T, bias=True))[0])
            expected[index] = offset * min(1, 2.5 * thickness / np.linalg.norm(offset))
    np.testing.assert_allclose(compute_protrusions(points, 9.0, 1.0), expected, atol=1e-6)
