"""Scans with ground-truth vertices, sampled from the morphable model so that they need no external data."""

from functools import cache

import numpy as np

from rilievo.io.meshes.mesh import Mesh
from testkit.engines import get_shared_engine


@cache
def get_scan_pipeline():
    return get_shared_engine().get_scan_pipeline(None)


def fit_scan(scan):
    return get_scan_pipeline().fit_scan(scan)


def generate_face(seed, expression_std=0.0):
    template, rng = get_scan_pipeline().pack.template, np.random.default_rng(seed)
    neutral = template.compute_neutral(rng.standard_normal(template.surface.identity_count))
    offsets = template.compute_expression_offsets(expression_std * np.random.default_rng(seed + 1).standard_normal(12))
    return Mesh((neutral + offsets).astype(float), template.triangles)
