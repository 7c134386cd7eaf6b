"""Loads the compiled kernels and the built-in packs before the first request needs them."""

import importlib

import numpy as np

from rilievo.io.meshes.readers import read_sequence
from signature_service.captures import Capture
from signature_service.configuration import Configuration
from signature_service.matching.plda import Metric
from signature_service.s3ds import signatures
from signature_service.search.quantized import QuantizedVectors
from signature_service.search.vectors import GalleryVectors


def warm_up_kernels() -> None:
    """Run each numba kernel once on a one-triangle mesh, and load the signature packs and SciPy's submodules."""
    for name in ("linalg", "sparse", "special"):
        importlib.import_module(f"scipy.{name}")
    frames = read_sequence([("", b"v 0 0 0\nv 1 0 0\nv 1 1 0\nf 1 2 3")])
    selection = Configuration().select_triangles(Capture.from_frames(frames))
    for dtype in (np.float32, np.float64):
        signatures(frames.vertices.astype(dtype), frames.triangles, selection)
    metric = Metric(np.zeros(1, np.float32), np.eye(1, dtype=np.float32))
    QuantizedVectors(metric).find_nearest(GalleryVectors(1), np.ones(1), 1)
