"""A JPEG without metadata is opened without Pillow, with the same result."""

import numpy as np
import pytest
from PIL import Image

from depth_service.io.images import decode_image
from depth_service.io.images.jpeg_segments import read_plain_jpeg_size
from rilievo.errors import TooLargeError, UnsupportedMediaError
from testkit.photos import encode_image, load_sample_image

IMAGE = load_sample_image().resize((101, 75))
JPEG = encode_image(IMAGE)


@pytest.mark.parametrize("options", [{}, {"subsampling": 0, "optimize": True}, {"comment": "text"}])
def test_plain_file_has_the_pixels_of_the_same_file_with_metadata(options):
    (exif := Image.Exif())[0x010F] = "maker"
    plain, tagged = encode_image(IMAGE, **options), encode_image(IMAGE, exif=exif, **options)
    assert (read_plain_jpeg_size(plain), read_plain_jpeg_size(tagged)) == (IMAGE.size, None)
    np.testing.assert_array_equal(decode_image(plain).get_level(1)[0], decode_image(tagged).get_level(1)[0])


@pytest.mark.parametrize(("mode", "options"), [("L", {}), ("CMYK", {}), ("RGB", {"progressive": True})])
def test_other_kinds_are_not_plain(mode, options):
    assert read_plain_jpeg_size(encode_image(IMAGE.convert(mode), **options)) is None


@pytest.mark.parametrize("length", [2, 21, 170, 620, len(JPEG) // 2])
def test_truncated_file_is_rejected(length):
    with pytest.raises(UnsupportedMediaError):
        decode_image(JPEG[:length]).get_level(1)


def test_declared_size_is_limited():
    start = JPEG.index(b"\xff\xc0") + 5
    with pytest.raises(TooLargeError, match="megapixels"):
        decode_image(JPEG[:start] + b"\xf0\x00\xf0\x00" + JPEG[start + 4 :])
