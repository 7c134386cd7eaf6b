"""Decoding of normal maps."""

import io

import numpy as np
import pytest
from PIL import Image

from depth_service.export.png import CanvasRegion, write_png
from rilievo.client.maps import decode_normals


def encode_with_pillow(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


@pytest.mark.parametrize("size", [1, 40, 300])
@pytest.mark.parametrize("is_from_server", [True, False])
def test_normals_are_decoded_from_any_png_encoder(size, is_from_server):
    rng = np.random.default_rng(0)
    normals = rng.normal(size=(size, size + 1, 3))
    normals /= np.linalg.norm(normals, axis=2, keepdims=True)
    normals[rng.random(normals.shape[:2]) < 0.3] = np.nan
    pixels = np.nan_to_num(np.rint(127.5 * (normals + 1))).astype(np.uint8)
    png = write_png(CanvasRegion(pixels, 0, 0, size + 1, size)) if is_from_server else encode_with_pillow(pixels)
    np.testing.assert_allclose(decode_normals(png, {}), normals, atol=0.004)
