"""A JPEG that has lost data is rejected, and one with a harmless defect is not."""

import numpy as np
import pytest

from depth_service.io.images import decode_image
from rilievo.errors import UnsupportedMediaError
from testkit.photos import encode_image, load_sample_image


def decode_pixels(data):
    return decode_image(data).get_level(1)[0]


@pytest.mark.parametrize(("mode", "options"), [("RGB", {}), ("L", {}), ("RGB", {"progressive": True})])
def test_missing_block_is_rejected(mode, options):
    data = encode_image(load_sample_image().convert(mode), **options)
    with pytest.raises(UnsupportedMediaError, match=r"The image is corrupt or truncated \(Corrupt JPEG data"):
        decode_pixels(data[:-2000] + data[-1000:])


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_padding_does_not_change_the_pixels(mode):
    data = encode_image(load_sample_image().convert(mode))
    table_offset = data.index(b"\xff\xdb")
    for offset in (table_offset, len(data) - 2):
        np.testing.assert_array_equal(decode_pixels(data[:offset] + bytes(40) + data[offset:]), decode_pixels(data))
