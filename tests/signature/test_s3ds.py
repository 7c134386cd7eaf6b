"""Tests of the S3DS indicator, the Lie Bodies decomposition and /v1/signatures."""

import io

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from rilievo.errors import InvalidMeshError
from signature_service.lie_bodies import decompose
from signature_service.s3ds import signatures
from testkit.mesh_files import as_uploads, encode_all_formats
from testkit.populations import SmallPopulation
from testkit.server_calls import get_error_code

POPULATION = SmallPopulation()
CORNERS = np.random.default_rng(0).normal(size=(500, 3, 3))


def compute_indicators(corners):
    indices = np.arange(len(corners))
    return signatures(np.reshape(corners, (1, -1, 3)), 3 * indices[:, None] + np.arange(3), indices)[0]


def test_indicators_of_known_triangles_match_closed_form():
    corners = [[(0, 0, 0), (1, 0, 0), (1, 1, 0)], [(0, 0, 0), (4, 0, 0), (0, 3, 0)], [(1, 2, 3), (3, 3, 5), (1, 5, 3)]]
    np.testing.assert_allclose(compute_indicators(corners), [1, 4 / 3, 1.060660], rtol=1e-6)


def test_indicator_is_similarity_and_mirror_invariant_but_depends_on_vertex_order():
    transformed = CORNERS @ Rotation.random(rng=1).as_matrix() * [-1000, 1000, 1000] + 600
    np.testing.assert_allclose(compute_indicators(transformed), compute_indicators(CORNERS), rtol=1e-6)
    assert not np.allclose(compute_indicators(np.roll(CORNERS, 1, axis=1)), compute_indicators(CORNERS), rtol=0.1)


def test_decomposition_factors_are_group_members_that_reproduce_edges():
    deformation = decompose(CORNERS)
    np.testing.assert_allclose(
        deformation.compute_edges(), (CORNERS[:, 1:] - CORNERS[:, :1]).swapaxes(1, 2), atol=1e-12
    )
    np.testing.assert_allclose(deformation.rotation @ deformation.rotation.swapaxes(1, 2) - np.eye(3), 0, atol=1e-12)
    np.testing.assert_allclose(np.linalg.det(deformation.rotation), 1)
    assert (deformation.in_plane[:, :, 0] == [1, 0]).all()
    assert min(deformation.in_plane[:, 1, 1].min(), deformation.scale.min()) > 0


def test_decomposition_indicator_equals_kernel_output():
    np.testing.assert_allclose(decompose(CORNERS).indicator(), compute_indicators(CORNERS), rtol=1e-6)


@pytest.mark.parametrize("third_vertex", [(2, 0, 0), (0, 0, 0), (np.nan, 0, 0)])
def test_decompose_rejects_collapsed_triangle(third_vertex):
    with pytest.raises(InvalidMeshError, match="collapsed"):
        decompose(np.array([(0, 0, 0), (1, 0, 0), third_vertex]))


def post_signatures(api, data=None, **params):
    return api.post("/v1/signatures", params=params, files={"sequence": data or POPULATION.generate_npz(0)})


@pytest.mark.parametrize(
    ("params", "selection"), [({"srr": 1}, range(128)), ({"srr": 50}, [0, 50, 100]), ({"selection": "7, 2"}, [7, 2])]
)
def test_route_returns_indicators_of_selected_triangles(api, params, selection):
    result = post_signatures(api, **params).json()
    assert result["selection"] == list(selection)
    np.testing.assert_allclose(result["signatures"], POPULATION.generate_ratios(0)[:, selection], rtol=1e-6)


def test_npy_and_csv_formats_contain_exact_indicators(api):
    expected = POPULATION.generate_ratios(0)
    np.testing.assert_array_equal(np.load(io.BytesIO(post_signatures(api, format="npy").content)), expected)
    table = np.loadtxt(io.BytesIO(post_signatures(api, format="csv").content), np.float32, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(table, expected)


def test_signature_is_independent_of_mesh_format(api):
    expected = post_signatures(api, POPULATION.generate_npz(0, frames=11)).json()
    for name, form in encode_all_formats(POPULATION.generate_vertices(0, frames=11), POPULATION.quads).items():
        files = [(upload.field, (upload.filename or "blob", upload.data)) for upload in as_uploads(*form)]
        result = api.post("/v1/signatures", files=files).raise_for_status().json()
        assert result["topology"] == expected["topology"], name
        np.testing.assert_allclose(result["signatures"], expected["signatures"], rtol=1e-6, err_msg=name)


def test_json_mesh_body_returns_signature(api):
    body = {"vertices": [[[0, 0, 0], [4, 0, 0], [0, 3, 0]]], "triangles": [[0, 1, 2]]}
    assert api.post("/v1/signatures", json=body).json()["signatures"] == [[pytest.approx(4 / 3)]]


def test_collapsed_triangle_returns_422_with_frame_and_triangle_index(api):
    vertices = POPULATION.generate_vertices(0)
    vertices[2, 1] = vertices[2, 0]
    result = post_signatures(api, POPULATION.generate_npz(0, vertices=vertices))
    assert get_error_code(result) == (422, "invalid_mesh")
    assert "frame 2, triangle 0 is collapsed" in result.json()["detail"]


INVALID_SELECTIONS = [{"selection": "128"}, {"selection": "1,1"}, {"selection": "1", "srr": 2}, {"srr": 0}]


@pytest.mark.parametrize("params", INVALID_SELECTIONS)
def test_invalid_selection_returns_422(api, params):
    assert get_error_code(post_signatures(api, **params)) == (422, "invalid_request")
