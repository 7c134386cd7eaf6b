"""A JPEG that two cores decode has the pixels and the errors of one that a single core decodes."""

import contextvars
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image
from simplejpeg import decode_jpeg

from depth_service.io.images import decode_image, jpeg
from depth_service.io.images.jpeg_segments import split_at_restart_marker
from rilievo.errors import UnsupportedMediaError
from rilievo.server.cores import has_spare_core
from testkit.photos import encode_image, load_sample_image


def create_photo(seed, size, max_noise):
    rng = np.random.default_rng(seed)
    pixels = np.asarray(load_sample_image().resize(size)) + rng.integers(-max_noise, max_noise + 1, (*size[::-1], 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def decode_half_size(data, *, uses_two_cores):
    (context := contextvars.copy_context()).run(has_spare_core.set, uses_two_cores)
    return context.run(lambda: decode_image(data, short_side_px=300).get_level(2)[0])


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("options", [{"restart_marker_rows": 1}, {"restart_marker_blocks": 1, "optimize": True}])
def test_parts_have_the_pixels_of_the_whole_file(subsampling, options):
    for seed, (quality, max_noise) in enumerate([(30, 0), (75, 5), (95, 20), (100, 12)]):
        width = 97 + 16 * seed
        data = encode_image(
            create_photo(seed, (width, 301), max_noise), quality=quality, subsampling=subsampling, **options
        )
        _, *files = split_at_restart_marker(data)
        for reduction in (2, 4, 8):
            min_width = -(-width // reduction)
            parts = [decode_jpeg(file, min_width=min_width) for file in files]
            np.testing.assert_array_equal(np.vstack(parts), decode_jpeg(data, min_width=min_width))


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}, {"restart_marker_rows": 1, "progressive": True}])
def test_spare_core_changes_neither_pixels_nor_errors(options):
    data = encode_image(create_photo(0, (801, 751), 40), quality=92, **options)
    assert len(data) > 250_000
    with patch.object(jpeg, "decode_jpeg", wraps=decode_jpeg) as spy:
        decode_half_size(data, uses_two_cores=True)
    assert spy.call_count == (2 if options == {"restart_marker_rows": 1} else 1)
    np.testing.assert_array_equal(*(decode_half_size(data, uses_two_cores=flag) for flag in (True, False)))
    with pytest.raises(UnsupportedMediaError, match="truncated"):
        decode_half_size(data[:-9000], uses_two_cores=True)


def test_corrupt_header_gives_two_files_or_none():
    data = encode_image(create_photo(0, (64, 300), 20), restart_marker_rows=1)
    rng, split_count = np.random.default_rng(0), 0
    for _ in range(2000):
        corrupt = np.frombuffer(data, np.uint8).copy()
        corrupt[rng.integers(0, data.index(b"\xff\xda") + 14, 3)] = rng.choice([0, 1, 17, 255], 3)
        split_count += split_at_restart_marker(corrupt.tobytes()) is not None
    assert 0 < split_count < 2000
