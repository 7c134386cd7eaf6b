"""An `Idempotency-Key` distinguishes the faces of one photo."""

import pytest
from PIL import Image

from testkit.photos import encode_image
from testkit.requirements import get_shared_path
from testkit.server_calls import create_gallery, get_error_code


@pytest.mark.parametrize("features", ["appearance", "shape"])
def test_key_cannot_be_reused_for_another_face_of_the_photo(api, features):
    image = Image.new("RGB", (1280, 640))
    for index, person in enumerate(("001", "002")):
        with Image.open(get_shared_path(f"data/london/{person}/neutral_front.jpg")) as portrait:
            image.paste(portrait.resize((640, 640)), (640 * index, 0))
    url = f"/v1/galleries/{create_gallery(api, features=features)}/identities/ada/samples"
    request = {"files": {"image": encode_image(image)}, "headers": {"Idempotency-Key": "one"}}
    first, repeated, other = (api.post(url, params={"face": face}, **request) for face in (0, 0, 1))
    assert first.raise_for_status().json()["id"] == repeated.raise_for_status().json()["id"]
    assert get_error_code(other) == (409, "conflict")
