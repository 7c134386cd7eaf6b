"""Photos, videos and cached faces in `appearance` galleries, and captures that show two people."""

import io
from functools import cache

import numpy as np
import onnx.parser
import pytest
from PIL import Image

from rilievo import Client
from rilievo.errors import IdentityMismatchError
from rilievo.io.archives import write_zip
from rilievo.io.packs import write_pack
from rilievo.schemas.models import EMBEDDING_MODEL, EMBEDDING_MODEL_SHA256, Manifest
from testkit.clips import encode_video
from testkit.fits import add_occluder, read_london_photos
from testkit.photos import encode_image, read_sample_photo
from testkit.requirements import get_shared_path
from testkit.server_calls import (
    create_gallery,
    get_error_code,
    make_capture,
    make_unique_name,
    submit_job,
    wait_for_job_end,
)

MISMATCH = 409, "identity_mismatch"
POOLING_GRAPH = """<ir_version: 8, opset_import: ["": 17]> pooling (float[1, 3, 32, 32] image) => (float[1, 48] flat) {
    pooled = AveragePool <kernel_shape = [8, 8], strides = [8, 8]> (image)
    flat = Flatten(pooled)
}"""
PARAMETERS = {"input_px": 32, "eye_distance_px": 10, "eye_row_px": 14, "embedding_size": 48, "max_mated_distance": 1}


@cache
def read_photo(person, view="front", expression="neutral"):
    with Image.open(io.BytesIO(read_london_photos(person, view, expression=expression)[0])) as image:
        return encode_image(image.reduce(3))


def build_video(*photos):
    return encode_video([np.asarray(Image.open(io.BytesIO(photo))) for photo in photos for _ in range(5)])


def make_embedding_pack(name, **parameters):
    graph = onnx.parser.parse_model(POOLING_GRAPH).SerializeToString()
    return write_pack(
        Manifest(name=name, kind="embedding", parameters=PARAMETERS | parameters), {}, {"embedding": graph}
    )


def test_default_gallery_identifies_photos_videos_and_cached_faces(api):
    url = f"/v1/galleries/{create_gallery(api)}"
    face_id = api.post("/v1/faces", content=read_photo(5)).json()["id"]
    samples = {
        1: {"content": read_photo(1)},
        3: {"content": build_video(read_photo(3))},
        5: {"json": {"face_id": face_id}},
    }
    for person, request in samples.items():
        api.post(f"{url}/identities/{person}/samples", **request).raise_for_status()
    record = api.get(url).json()
    assert record["features"] == "appearance"
    assert (record["model"], record["model_sha256"]) == (EMBEDDING_MODEL, EMBEDDING_MODEL_SHA256)

    probes = [read_photo(person, "left_3quarter", "smiling") for person in (1, 3, 5, 7)]
    decisions = [api.post(f"{url}/identify", content=probe).json() for probe in probes]
    assert [decision["identity"] for decision in decisions] == ["1", "3", "5", None]
    assert api.post(f"{url}/identify", content=build_video(probes[0])).json()["identity"] == "1"
    face_id = api.post("/v1/faces", content=probes[1]).json()["id"]
    assert api.post(f"{url}/identify", params={"face_id": face_id}).json() == decisions[1]


def test_capture_without_pixels_is_a_source_mismatch(api):
    name = create_gallery(api, features="appearance")
    for files in ({"sequence": make_capture(0)}, {"scan": b"never decoded"}):
        response = api.post(f"/v1/galleries/{name}/identities/ada/samples", files=files)
        assert get_error_code(response) == (409, "source_mismatch")
    response = api.post("/v1/signatures", params={"gallery": name}, content=read_sample_photo())
    assert get_error_code(response) == (409, "source_mismatch")


def test_masked_face_is_rejected_as_photo_and_as_cached_face(api):
    url, photo = f"/v1/galleries/{create_gallery(api)}/identities/ada/samples", add_occluder(read_photo(1), "a mask")
    for request in ({"content": photo}, {"json": {"face_id": api.post("/v1/faces", content=photo).json()["id"]}}):
        assert get_error_code(api.post(url, **request)) == (422, "bad_fit")


@pytest.mark.parametrize("features", ["appearance", "shape"])
def test_capture_of_two_people_is_rejected_and_nothing_is_stored(api, features):
    url = f"/v1/galleries/{create_gallery(api, features=features)}"
    photos = [("image", read_photo(1)), ("image", read_photo(3))]
    face_id = api.post("/v1/faces?check_person=false", files=photos).json()["id"]
    video = get_shared_path(f"data/failing/cut-two-people-{'a' if features == 'shape' else 'b'}.mp4").read_bytes()
    for request in ({"files": photos}, {"json": {"face_id": face_id}}, {"content": video}):
        assert get_error_code(api.post(f"{url}/identities/ada/samples", **request)) == MISMATCH, request.keys()
    assert api.get(url).json()["samples"] == 0
    assert api.post(f"{url}/identities/ada/samples?check_person=false", files=photos).json()["frames"] == 2


def test_client_overrides_wrong_name_and_filters_names(server, api):
    gallery = create_gallery(api)
    with Client(server.url, server.key) as client:
        client.enrol(gallery, "Ada", image=[read_photo(1), read_photo(1, "right_3quarter", "smiling")])
        with pytest.raises(IdentityMismatchError, match="check_person=false"):
            client.enrol(gallery, "Ada", image=read_photo(3))
        client.enrol(gallery, "Ada", image=read_photo(3), check_person=False)
        client.enrol(gallery, "Bo", image=read_photo(5))
        assert [person.name for person in client.people(gallery, q="aD")] == ["Ada"]


def test_mixed_job_item_fails_and_the_others_are_enrolled(api):
    files = {"ada/visit/1.jpg": read_photo(1), "ada/visit/2.jpg": read_photo(3), "bo.mp4": build_video(read_photo(5))}
    for options, expected_codes in [({}, ["identity_mismatch"]), ({"check_person": False}, [])]:
        gallery = create_gallery(api)
        job = wait_for_job_end(api, submit_job(api, write_zip(files), kind="enrol", gallery=gallery, **options))
        assert [error["code"] for error in job["errors"]] == expected_codes
        assert api.get(f"/v1/galleries/{gallery}").json()["identities"] == 2 - len(expected_codes)


def test_gallery_pins_uploaded_embedding_network(api):
    url, name, photo = f"/v1/galleries/{create_gallery(api)}", make_unique_name("network"), read_sample_photo()
    sha256 = api.put(f"/v1/models/{name}", content=make_embedding_pack(name)).raise_for_status().json()["sha256"]
    api.post(f"{url}/identities/ada/samples", params={"model": name}, content=photo).raise_for_status()
    assert [api.get(url).json()[key] for key in ("features", "model_sha256")] == ["appearance", sha256]
    face_id = api.post("/v1/faces", content=photo).json()["id"]
    for request in ({"content": photo}, {"json": {"face_id": face_id}}):
        assert api.post(f"{url}/identify", **request).json()["candidates"][0]["identity"] == "ada"
    response = api.post(f"{url}/identify", params={"model": EMBEDDING_MODEL}, content=photo)
    assert get_error_code(response) == (409, "source_mismatch")
    assert get_error_code(api.post("/v1/mesh", params={"model": name}, content=photo)) == (422, "invalid_request")
    assert get_error_code(api.delete(f"/v1/models/{name}")) == (409, "conflict")
    api.delete(url).raise_for_status()
    api.delete(f"/v1/models/{name}").raise_for_status()


@pytest.mark.parametrize(("parameters", "cause"), [({"input_px": 4}, "input_px"), ({"embedding_size": 7}, "shape")])
def test_invalid_embedding_pack_is_rejected(api, parameters, cause):
    response = api.put("/v1/models/invalid-network", content=make_embedding_pack("invalid", **parameters))
    assert (response.status_code, cause in response.json()["detail"]) == (422, True)


def test_probe_follows_a_gallery_that_was_replaced_with_other_features(api):
    url, photo = f"/v1/galleries/{create_gallery(api)}", read_photo(1)
    for features in ("appearance", "shape"):
        api.put(url, json={"features": features}).raise_for_status()
        api.post(f"{url}/identities/{features}/samples", content=photo).raise_for_status()
        for _ in range(2):  # the gateway may use a cached summary for the second
            assert api.post(f"{url}/identify", files={"image": photo}).json()["identity"] == features
        api.delete(url).raise_for_status()
    assert get_error_code(api.post(f"{url}/identify", content=photo)) == (404, "not_found")
