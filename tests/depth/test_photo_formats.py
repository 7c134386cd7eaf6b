"""PGM and PPM photos, and photos with HDR or wide-gamut color tags."""

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from depth_service.io.images import decode_image
from rilievo.errors import RilievoError, UnsupportedMediaError
from rilievo.io.archives import write_zip
from testkit import color_signals
from testkit.color_signals import COLORS, create_patches, encode_hlg, encode_pq, read_patches
from testkit.payloads import write_files
from testkit.photos import encode_image, load_sample_image
from testkit.requirements import get_shared_path
from testkit.server_calls import create_gallery, submit_job, wait_for_job_end

LINEAR = ((COLORS / 255 + 0.055) / 1.055) ** 2.4
NITS = color_signals.REFERENCE_WHITE_NITS * LINEAR @ color_signals.BT709_TO_BT2020.T


def encode_netpbm(pixels, magic, max_value=255):
    samples = np.rint(pixels * (max_value / 255)).astype(">u2" if max_value > 255 else "u1")
    raster = samples.tobytes() if magic in ("P5", "P6") else " ".join(map(str, samples.flat)).encode()
    return f"{magic}\n# 1 comment\n{pixels.shape[1]} {len(pixels)}\n{max_value}\n".encode() + raster


def encode_tagged_photo(signal, file_format, primaries, transfer):
    image = Image.fromarray(create_patches(np.rint(255 * signal).astype(np.uint8)))
    if file_format == "PNG":
        chunks = PngImagePlugin.PngInfo()
        chunks.add(b"cICP", bytes([primaries, transfer, 0, 1]))
        return encode_image(image, "PNG", pnginfo=chunks)
    data = encode_image(image, file_format, quality=100)
    start = data.index(b"colrnclx") + 8
    return data[:start] + bytes([0, primaries, 0, transfer]) + data[start + 4 :]


@pytest.mark.parametrize("max_value", [255, 1023, 65535])
@pytest.mark.parametrize("magic", ["P2", "P3", "P5", "P6"])
def test_netpbm_variants_decode_exactly(magic, max_value):
    pixels = np.random.default_rng(0).integers(256, size=(9, 14, 3 if magic in ("P3", "P6") else 1), dtype=np.uint8)
    pixels[0, 0] = ord("\n")
    assert (decode_image(encode_netpbm(pixels, magic, max_value)).get_level(1)[0] == pixels).all()


MALFORMED_NETPBM = [b"P5 4 4 255 abc", b"P2 2 2 255 1 2 3", b"P2 2 2 255 1 2 x 4", b"P6 4", b"P5 1 1 0 a"]


@pytest.mark.parametrize("data", MALFORMED_NETPBM)
def test_malformed_netpbm_is_unsupported_media(data):
    with pytest.raises(UnsupportedMediaError):
        decode_image(data)


@pytest.mark.parametrize(("mode", "magic", "name"), [("L", "P5", "ada.pgm"), ("RGB", "P3", "ada.ppm")])
def test_netpbm_photo_is_accepted_over_http(api, mode, magic, name):
    image = load_sample_image().reduce(2).convert(mode)
    data = encode_netpbm(np.asarray(image), magic)
    expected = api.post("/v1/mesh", content=encode_image(image, "PNG"))
    assert api.post("/v1/mesh", content=data).content == expected.content
    gallery = f"/v1/galleries/{create_gallery(api)}"
    api.post(f"{gallery}/identities/ada/samples", content=data).raise_for_status()
    assert api.get(gallery).json()["source"] == "image"
    archive = write_zip({f"1-{name}": data, f"2-{name}": data})
    assert api.post("/v1/sequences", files={"image": ("frames.zip", archive)}).headers["x-frames-found"] == "2"
    for kind in ("mesh", "sequence"):
        assert wait_for_job_end(api, submit_job(api, archive, kind=kind))["errors"] == []


def test_gallery_enrol_reads_a_directory_of_pgm_photos(cli):
    london_image = Image.open(get_shared_path("data/london/001/neutral_front.jpg"))
    for person, image in (("ada", load_sample_image()), ("bea", london_image)):
        write_files({f"people/{person}/1.pgm": encode_image(image.convert("L"), "PPM")})
    cli("gallery", "create", "pgm")
    cli("gallery", "enrol", "pgm", "people")
    assert "ada" in cli("gallery", "identify", "pgm", "people/ada/1.pgm").stdout


@pytest.mark.parametrize("file_format", ["PNG", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "signal"),
    [
        (1, 13, COLORS / 255),
        (12, 13, 1.055 * (LINEAR @ color_signals.BT709_TO_DISPLAY_P3.T) ** (1 / 2.4) - 0.055),
        (9, 16, encode_pq(NITS)),
        (9, 18, encode_hlg(NITS)),
    ],
)
def test_color_tags_are_applied(file_format, primaries, transfer, signal):
    pyramid = decode_image(encode_tagged_photo(signal, file_format, primaries, transfer))
    assert np.abs(read_patches(pyramid, len(COLORS)) - COLORS).mean() < 2


def test_corrupted_boxes_give_a_photo_or_a_client_error():
    original, rng = encode_tagged_photo(encode_pq(NITS), "AVIF", 9, 16), np.random.default_rng(0)
    statuses = set()
    for _ in range(100):
        data = bytearray(original)
        data[rng.integers(original.index(b"mdat"))] = rng.integers(256)
        try:
            decode_image(bytes(data))
            statuses.add(200)
        except RilievoError as error:
            statuses.add(error.status)
    assert {200, 415} <= statuses <= {200, 413, 415}


def test_camera_raw_file_is_not_fitted_from_its_thumbnail():
    thumbnail = Image.new("RGB", (160, 120))
    assert decode_image(encode_image(thumbnail, "TIFF", quality=None)).width == 160
    with pytest.raises(UnsupportedMediaError, match="thumbnail of 160 x 120"):
        decode_image(encode_image(thumbnail, "TIFF", quality=None, tiffinfo={ExifTags.Base.NewSubfileType: 1}))
