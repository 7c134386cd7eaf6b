"""Reads the arrays of an untrusted pack, and raises `InvalidRequestError` for a wrong shape, type or range."""

import numpy as np

from rilievo.arrays import Array, Floats, Ints
from rilievo.errors import InvalidRequestError
from rilievo.io.packs import Pack

ANY_LENGTH = -1


def read_floats(pack: Pack, name: str, *shape: int) -> Floats:
    """Return the finite float32 array `name` of `shape`, in which `ANY_LENGTH` matches any length but 0."""
    with np.errstate(over="ignore"):
        values = np.array(_read_array(pack, name, "fiu", shape), np.float32, order="C")
    if not (values.min() > -1e9 and values.max() < 1e9):
        raise InvalidRequestError(f"The pack's array '{name}' has values that are not finite or not below 1e9.")
    return values


def read_indices(pack: Pack, name: str, *shape: int, upper_bound: int) -> Ints:
    """Return the int32 array `name` of `shape`, with values from 0 to `upper_bound` - 1."""
    values = _read_array(pack, name, "iu", shape)
    if values.min() < 0 or values.max() >= upper_bound:
        raise InvalidRequestError(f"The pack's array '{name}' must contain indices from 0 to {upper_bound - 1}.")
    return np.array(values, np.int32, order="C")


def _read_array(pack: Pack, name: str, dtype_kinds: str, shape: tuple[int, ...]) -> Array:
    if name not in pack.arrays:
        raise InvalidRequestError(f"The pack has no array '{name}'.")
    values = pack.arrays[name]
    lengths_match = all(length in (ANY_LENGTH, actual) for length, actual in zip(shape, values.shape, strict=False))
    if not (values.ndim == len(shape) and lengths_match and values.size and values.dtype.kind in dtype_kinds):
        expected = ", ".join("any" if length == ANY_LENGTH else str(length) for length in shape)
        raise InvalidRequestError(f"The pack's array '{name}' is {values.dtype} {values.shape}; expected ({expected}).")
    return values
