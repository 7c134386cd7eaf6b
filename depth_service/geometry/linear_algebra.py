"""Dense linear algebra for numba kernels. At the sizes of a fit, BLAS spends half its time on packing and dispatch."""

import math

import numpy as np
from numba import njit

from depth_service.geometry.simd import LANE_COUNT, allocate_aligned, broadcast, load, multiply_add, store
from rilievo.arrays import Floats

_CHUNK_ROWS = 32  # of a Gram matrix's input, which then stay in the L1 cache
_BLOCK_ROWS = 6  # of its output, which fill the registers of AVX2
_JACOBI_SWEEPS = 6  # the convergence is quadratic, and a 3 x 3 matrix needs four


@njit(cache=True, nogil=True)
def compute_gram_matrix(rows: Floats) -> Floats:
    """Return the upper triangle of `rows.T @ rows` for contiguous float32 `rows`. The lower one is undefined."""
    row_count, size = rows.shape
    stride = (size + LANE_COUNT - 1) // LANE_COUNT * LANE_COUNT
    gram, chunk = allocate_aligned((size + _BLOCK_ROWS) * stride), allocate_aligned((_CHUNK_ROWS + 1) * stride)
    gram[:], chunk[:] = 0, 0
    for first_row in range(0, row_count, _CHUNK_ROWS):
        chunk_rows = min(_CHUNK_ROWS, row_count - first_row)
        for row in range(chunk_rows):
            for column in range(size):
                chunk[np.uint64(row * stride + column)] = rows[np.uint64(first_row + row), column]
        for left in range(0, stride, LANE_COUNT):
            for top in range(0, min(left + LANE_COUNT, size), _BLOCK_ROWS):
                _add_gram_block(gram, chunk, stride, chunk_rows, top, left)
    return gram.reshape(-1, stride)[:size, :size]


@njit(inline="always")
def _add_gram_block(gram: Floats, chunk: Floats, stride: int, chunk_rows: int, top: int, left: int) -> None:
    start = top * stride + left
    s0, s1, s2 = load(gram, start), load(gram, start + stride), load(gram, start + 2 * stride)
    s3, s4, s5 = load(gram, start + 3 * stride), load(gram, start + 4 * stride), load(gram, start + 5 * stride)
    for row in range(chunk_rows):
        values, index = load(chunk, row * stride + left), row * stride + top
        s0 = multiply_add(broadcast(chunk, index), values, s0)
        s1 = multiply_add(broadcast(chunk, index + 1), values, s1)
        s2 = multiply_add(broadcast(chunk, index + 2), values, s2)
        s3 = multiply_add(broadcast(chunk, index + 3), values, s3)
        s4 = multiply_add(broadcast(chunk, index + 4), values, s4)
        s5 = multiply_add(broadcast(chunk, index + 5), values, s5)
    store(gram, start, s0)
    store(gram, start + stride, s1)
    store(gram, start + 2 * stride, s2)
    store(gram, start + 3 * stride, s3)
    store(gram, start + 4 * stride, s4)
    store(gram, start + 5 * stride, s5)


@njit(cache=True, nogil=True, error_model="numpy")
def solve_positive_definite(matrix: Floats, vector: Floats) -> bool:
    """Overwrite `vector` with the solution, by Cholesky factorisation, and return whether the solution is finite.

    Only the upper triangle of the leading square of `matrix` is read.
    """
    size = len(vector)
    factor = _compute_cholesky_factor(matrix, size)
    for row in range(size):
        vector[row] /= factor[row, row]
        _subtract_multiple(vector[row + 1 :], factor[row, row + 1 : size], vector[row])
    for row in range(size - 1, -1, -1):
        vector[row] = (vector[row] - _compute_dot(factor[row, row + 1 : size], vector[row + 1 :])) / factor[row, row]
    return bool(np.isfinite(sum(vector)))


@njit(fastmath={"contract"}, error_model="numpy")
def _compute_cholesky_factor(matrix: Floats, size: int) -> Floats:
    """Return the upper triangular U with `U.T @ U == matrix`. It has NaN unless `matrix` is positive definite.

    The rows are updated in groups of four, with four earlier rows at a time, so each load serves several products.
    """
    padded_size = (size + 3) // 4 * 4
    factor = np.eye(padded_size)
    for row in range(size):
        _subtract_multiple(factor[row, row:size], matrix[row, row:size], -1.0)
        factor[row, row] = matrix[row, row]
    for top in range(0, padded_size, 4):
        for earlier in range(0, top, 4):
            a, b = factor[earlier, top:], factor[earlier + 1, top:]
            c, d = factor[earlier + 2, top:], factor[earlier + 3, top:]
            for offset in (0, 2):
                first, second = factor[top + offset, top:], factor[top + offset + 1, top:]
                a0, b0, c0, d0 = a[offset], b[offset], c[offset], d[offset]
                a1, b1, c1, d1 = a[offset + 1], b[offset + 1], c[offset + 1], d[offset + 1]
                for k in range(len(first)):
                    ak, bk, ck, dk = a[k], b[k], c[k], d[k]
                    first[k] = first[k] - a0 * ak - b0 * bk - c0 * ck - d0 * dk
                    second[k] = second[k] - a1 * ak - b1 * bk - c1 * ck - d1 * dk
        for row in range(top, top + 4):
            values = factor[row, row:]
            for earlier in range(top, row):
                _subtract_multiple(values, factor[earlier, row:], factor[earlier, row])
            values *= 1 / np.sqrt(values[0])
    return factor


@njit(cache=True, error_model="numpy")
def find_nearest_rotation(matrix: Floats) -> tuple[Floats, float, float]:
    """Return the rotation that is nearest to the (3, 3) `matrix`, and the two largest singular values.

    The rotation is undefined if the second value is 0. The method is the one-sided Jacobi singular value decomposition.
    """
    rows = np.hstack((matrix, np.eye(3)))  # ends with each scaled right singular vector, followed by its left one
    for _ in range(_JACOBI_SWEEPS):
        for first, second in ((0, 1), (0, 2), (1, 2)):
            a, b = rows[first, :3], rows[second, :3]
            difference, product = _compute_dot(a, a) - _compute_dot(b, b), _compute_dot(a, b)
            angle = math.atan2(2 * product, difference) / 2  # which also moves the longer row first
            cos, sin = math.cos(angle), math.sin(angle)
            for column in range(6):
                x, y = rows[first, column], rows[second, column]
                rows[first, column], rows[second, column] = cos * x + sin * y, cos * y - sin * x
    a, b = rows[0], rows[1]
    largest, middle = math.sqrt(_compute_dot(a[:3], a[:3])), math.sqrt(_compute_dot(b[:3], b[:3]))
    rotation = np.empty((3, 3))
    for row, column in np.ndindex(3, 3):
        # The third pair of singular vectors is the cross product of the others, which excludes a reflection.
        third = compute_cross(a[3:], b[3:], row) * compute_cross(a, b, column) / (largest * middle)
        rotation[row, column] = a[3 + row] * a[column] / largest + b[3 + row] * b[column] / middle + third
    return rotation, largest, middle


@njit(nogil=True)
def compute_cross(first: Floats, second: Floats, axis: int) -> float:
    """Return one coordinate of the cross product of the vectors at the start of `first` and `second`."""
    return float(first[(axis + 1) % 3] * second[(axis + 2) % 3] - first[(axis + 2) % 3] * second[(axis + 1) % 3])


@njit(fastmath={"contract"})
def _subtract_multiple(target: Floats, values: Floats, factor: float) -> None:
    for index in range(len(target)):
        target[index] -= factor * values[index]


@njit(fastmath={"contract", "reassoc"})
def _compute_dot(first: Floats, second: Floats) -> float:
    total = 0.0
    for index in range(len(first)):
        total += first[index] * second[index]
    return total
