"""Tests of the built-in signature packs for photos, videos and scans, through the API."""

import io

import numpy as np
import pytest
from PIL import Image

from depth_service.geometry.points import compute_triangle_areas, sample_surface
from rilievo.io.archives import write_npy
from testkit.clips import add_noise, encode_video
from testkit.fits import read_london_photos
from testkit.requirements import get_shared_path
from testkit.scans import generate_face
from testkit.server_calls import create_gallery


def read_photo(person, session):
    return read_london_photos(person, "front", expression=("neutral", "smiling")[session])[0]


def build_video(person, session):
    with Image.open(io.BytesIO(read_photo(person, session))) as image:
        return encode_video(add_noise([np.asarray(image.resize((640, 640)))] * 3, 2))


def build_scan(person, session):
    surface = generate_face(person, expression_std=0.5 * session)
    points = sample_surface(surface, compute_triangle_areas(surface), 40_000)
    return write_npy(points + np.random.default_rng(session).normal(0, 0.15, points.shape))


@pytest.mark.parametrize(("source", "factory"), [("image", read_photo), ("video", build_video), ("scan", build_scan)])
def test_single_identity_gallery_accepts_mated_and_rejects_non_mated_probes(api, source, factory):
    url = f"/v1/galleries/{create_gallery(api, features='shape')}"
    api.post(f"{url}/identities/ada/samples", files={source: factory(0, 0)}).raise_for_status()
    assert api.get(url).json()["calibration"]["prior"] == f"signature-{source}-2"
    results = [api.post(f"{url}/identify", files={source: factory(person, 1)}).json() for person in range(3)]
    assert [result["decision"] for result in results] == ["identity", "distractor", "distractor"]


@pytest.mark.parametrize("size", [1, 10, 40])
def test_fpir_on_people_outside_training_data_stays_within_rate(api, size):
    url = f"/v1/galleries/{create_gallery(api, features='shape')}"
    photos = [path.read_bytes() for path in sorted(get_shared_path("data/photos/congress").glob("*.jpg"))]
    for index, photo in enumerate(photos[:size]):
        api.post(f"{url}/identities/{index}/samples?face=0", content=photo).raise_for_status()
    responses = [api.post(f"{url}/identify?face=0", content=photo) for photo in photos[40:]]
    decisions = [response.raise_for_status().json()["decision"] for response in responses]
    # At an FPIR of 1%, the probability of more than 3 false positives in 80 searches is below 1%.
    assert decisions.count("distractor") >= len(decisions) - 3


def test_gallery_of_36_people_has_tpir_of_at_least_80_percent(api):
    url, people = f"/v1/galleries/{create_gallery(api, features='shape')}", range(36)
    for person in people:
        api.post(f"{url}/identities/{person}/samples", content=read_photo(person, 0)).raise_for_status()
    results = [api.post(f"{url}/identify", content=read_photo(person, 1)).json() for person in people]
    assert np.mean([results[person]["identity"] == str(person) for person in people]) >= 0.8
