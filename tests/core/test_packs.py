"""The pack format, and the hashes of the built-in packs."""

import hashlib

import numpy as np
import pytest

from rilievo.errors import InvalidRequestError, NotFoundError
from rilievo.io.archives import write_zip
from rilievo.io.packs import Manifest, list_builtin_paths, load_builtin_pack, read_pack, write_pack

# Galleries, exports and jobs pin these. Add a row for each new pack; never change or remove one.
RELEASED_PACK_HASHES = {
    "cdl-1": "668994cd1cf6129643f11b815d2e7bb9d80f802ff004bac602a73e7f464a46c3",
    "face-1": "d12df2203ebf8ddd269f09b755fce4f618b691e03ff669792b898ded8182069b",
    "face-2": "5c37078e2304f90c6fdb150a6c47beafd7538e68a0f2acf301af9b28d75beaef",
    "head-1": "44920c7ecd16c57b19bac0670eb888a8582a239efc662591b317984cae88a063",
    "jdl-1": "268cef37ed39adda1c464ab3965aeac00917294d78ea41698e2e24137c267471",
    "signature-appearance-1": "95ff6b298e03647b68e8b057c84e41ec1d79595e4c16390aa4a720e6fbf1f889",
    "signature-external-1": "042bdf77e349a2c3f86fe8615455caf480274a65eada9393f939627166781881",
    "signature-image-1": "14aa5dba38e64838d40f40f421bbca6d49538f0a3bcb411ad11c51a949c432d1",
    "signature-image-2": "51619ee2c9abdb367c85a086e75af8c2c44c493a00c30bfb3bf118ca886ccf95",
    "signature-scan-1": "89719716bd5b07eab0d2eef69c530773e4d65f2d399be08be0cc3f01e556d370",
    "signature-scan-2": "1b8320596afbc1f35bd121eaaf2779c3e9c01a19ac4cfd8b9a5ed15ae51e68c8",
    "signature-video-1": "e7a92a4685412f8b8943fb25b1df479d0b75b19340094f2e5f2ac040395b26da",
    "signature-video-2": "d2a07d3d61b1603109ba844c6c45d167da3167644c62c4afe6611c23af078068",
}


def test_released_packs_stay_built_in_and_unchanged():
    assert {name: load_builtin_pack(name).sha256 for name in list_builtin_paths()} == RELEASED_PACK_HASHES


def test_pack_round_trips_with_reproducible_hash():
    manifest = Manifest(name="mine", kind="face", parameters={"atoms": 512})
    file, second_file = (write_pack(manifest, {"mean": np.eye(3)}, {"net": b"graph"}) for _ in range(2))
    pack = read_pack(file)
    assert (pack.manifest, pack.networks) == (manifest, {"net": b"graph"})
    assert pack.sha256 == hashlib.sha256(second_file).hexdigest()
    np.testing.assert_array_equal(pack.arrays["mean"], np.eye(3))


@pytest.mark.parametrize("manifest", [b"", b"[]", b'{"name": "a"}', b'{"format": 2, "name": "a", "kind": "face"}'])
def test_invalid_or_newer_manifest_is_rejected(manifest):
    with pytest.raises(InvalidRequestError, match="manifest"):
        read_pack(write_zip({"manifest.json": manifest}))


def test_builtin_pack_names_match_file_names():
    assert [load_builtin_pack(name).manifest.name for name in list_builtin_paths()] == list(list_builtin_paths()) != []
    with pytest.raises(NotFoundError):
        load_builtin_pack("../README")
