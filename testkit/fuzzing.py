"""Corrupts files at random, to check that the readers reject them with a `RilievoError`."""

import numpy as np

from rilievo.errors import RilievoError
from signature_service.captures import read_capture
from testkit.mesh_files import as_uploads, encode_all_formats, encode_glb
from testkit.populations import SmallPopulation

_EDGE_CASES = (b"-1", b"0", b"1e999", b"nan", b"4294967296", b"9" * 20, b"null", b"[]", b"{}", b'"a"', b"0.5", b"\n")
_EDGE_CASES += (b"\\\n", b"\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\xc0\x7f", b"/", b",", b";", b"true")
_GLTF_KEYS = ("byteStride", "byteOffset", "sparse", "matrix", "rotation", "scale", "weights", "children")


def corrupt_bytes(data, random):
    """Return `data` with a few bytes replaced, repeated or deleted, mostly near the start, where headers are."""
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        offset, length = int(len(data) * random.random() ** 2), random.choice((0, 1, 1, 2, 4, 20))
        token = random.choice(_EDGE_CASES)
        match random.randrange(6):
            case 0:
                data[offset : offset + length] = random.randbytes(length)
            case 1:
                data[offset : offset + length] = token
            case 2:
                data[offset : offset + len(token)] = token
            case 3:
                data[offset:offset] = data[offset : offset + length] * random.choice((1, 100))
            case 4:
                del data[offset : offset + length]
            case _:
                del data[offset:]
    return bytes(data)


def _corrupt_json(document, random):
    """Replace one value of `document`. Corrupting bytes seldom leaves a GLB's JSON parsable."""
    while True:
        key = random.choice(list(document) if isinstance(document, dict) else range(len(document)))
        if not isinstance(document[key], dict | list) or random.random() < 0.15:
            break
        document = document[key]
    if isinstance(document, dict) and random.random() < 0.3:
        key = random.choice(_GLTF_KEYS)
    document[key] = random.choice((-1, 0, 1, 3, 2**31, 10**12, 0.5, None, True, "a", [], {}, [0], [0] * 4, [[1.0]]))


def fuzz_readers(round_count, random):
    """Read corrupted files and return the rejection count. Any exception but `RilievoError` is a bug."""
    population, rejected_count = SmallPopulation(side=3), 0
    vertices = population.generate_vertices(0, frames=2)
    uploads = list(encode_all_formats(vertices, population.quads).values())
    for _ in range(round_count):
        ((name, data), *other_files), topology = random.choice(uploads)
        if data.startswith(b"glTF") and random.random() < 0.7:
            data = encode_glb(vertices, population.triangles, lambda document: _corrupt_json(document, random))
        else:
            data = corrupt_bytes(data, random)
        try:
            capture = read_capture(as_uploads([(name, data), *other_files], topology))
            assert np.isfinite(capture.compute_indicators(np.arange(capture.topology.triangle_count))).all()
        except RilievoError:
            rejected_count += 1
        except BaseException as error:
            error.add_note(f"while reading {data!r}")
            raise
    return rejected_count
