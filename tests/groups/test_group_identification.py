"""`face=all` on `identify`, and through the client and the command line."""

import io

import numpy as np
import pytest
from PIL import Image

from rilievo.io.archives import read_zip
from testkit.crowds import Cutout, Placement, compose_group, match_placements
from testkit.fits import add_occluder, read_london_photos
from testkit.photos import encode_image
from testkit.server_calls import create_gallery, get_error_code
from tests.groups.photos import PLACEMENTS, compose_photo, get_group_photo, load_cutout


def read_portrait(person):
    return encode_image(Image.open(io.BytesIO(*read_london_photos(person, "front"))).reduce(3))


def enrol_people(api, features):
    gallery = create_gallery(api, features=features)
    for person in (0, 2):
        response = api.post(f"/v1/galleries/{gallery}/identities/p{person}/samples", content=read_portrait(person))
        assert response.raise_for_status().headers["x-face-count"] == "1"
    return gallery


@pytest.fixture(scope="module")
def gallery(api):
    return enrol_people(api, "appearance")


@pytest.mark.parametrize("features", ["appearance", "shape"])
def test_each_face_is_identified_and_an_occluded_one_is_rejected(api, features):
    url = f"/v1/galleries/{enrol_people(api, features)}/identify"
    photo = compose_photo(
        load_cutout(0), load_cutout(2), Cutout.from_photo(add_occluder(read_portrait(1), "sunglasses"))
    )
    response = api.post(url, params={"face": "all"}, content=photo)
    items = response.raise_for_status().json()["items"]
    assert response.headers["x-face-count"] == "3"
    assert (
        match_placements([item["box"] for item in items], PLACEMENTS) == [item["face"] for item in items] == [0, 1, 2]
    )
    assert [item["candidates"][0]["identity"] for item in items[:2]] == ["p0", "p2"]
    assert (items[2]["code"], "eyes cannot be seen" in items[2]["detail"]) == ("bad_fit", True)
    assert api.post(url, params={"face": 1}, content=photo).json()["candidates"][0]["identity"] == "p2"


def test_second_match_of_one_identity_needs_a_stricter_threshold(client, gallery):
    photo = compose_photo(load_cutout(0, expression="smiling"), load_cutout(0), load_cutout(1))
    smiling, same, impostor = client.identify(gallery, image=photo, face="all").items
    assert [(item.identity, item.duplicate_of) for item in (smiling, same, impostor)] == [
        ("p0", 1),
        ("p0", None),
        (None, None),
    ]
    assert smiling.false_accept_rate == pytest.approx(same.false_accept_rate / 100)
    assert smiling.threshold > same.threshold


def test_client_returns_groups_and_scenes(client):
    group = client.fit(get_group_photo(), face="all")
    scene = client.mesh(group)
    assert (list(scene.geometry), scene.units) == (["face_0", "face_1", "face_2"], "mm")
    np.testing.assert_allclose(scene.geometry["face_1"].vertices, client.mesh(group.items[1], frame="camera").vertices)
    np.testing.assert_array_equal(np.isnan(client.normals(group)[..., 0]), np.isnan(client.depth(group)))


def test_commands_take_all_faces(cli, tmp_path, monkeypatch, server, gallery):
    (tmp_path / "team.jpg").write_bytes(get_group_photo())
    cli("mesh", "team.jpg", "--face", "all", "--format", "stl", "-o", "meshes/")
    assert len(read_zip((tmp_path / "meshes" / "team.zip").read_bytes(), "")) == 3
    cli("depth", "team.jpg", "--face", "all", "-o", "team.npy")
    assert all(np.load("team.npy")[round(at.y), round(at.x)] > 0 for at in PLACEMENTS)
    assert "--face: Input should be" in cli("depth", "team.jpg", "--face", "x", "-o", "x.npy", status=2).output
    monkeypatch.setenv("RILIEVO_API_KEY", server.key)
    lines = cli("gallery", "identify", gallery, "team.jpg", "--face", "all", "--url", server.url).stdout.splitlines()
    assert [line.split(": ")[2].split(" (")[0] for line in lines] == ["p0", "no match", "p2"]


def test_second_face_that_only_counting_finds_is_rejected(api, gallery):
    placements = [Placement(200, 200, 220), Placement(700, 100, 55)]
    photo = compose_group(np.full((400, 800, 3), 150, np.uint8), [load_cutout(0), load_cutout(1)], placements)
    assert get_error_code(api.post(f"/v1/galleries/{gallery}/identify", content=photo)) == (422, "multiple_faces")
