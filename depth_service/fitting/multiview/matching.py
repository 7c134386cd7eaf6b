"""Matches skin texture patches between two unwrapped images by normalised cross-correlation (NCC).

An image is divided into square cells, and a patch is a block of 2 by 2 cells. So overlapping patches share their
products. Cell (0, 0) starts at pixel (1, 1), which centres each patch on a pixel of the image at half its size.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numba import njit

from depth_service.geometry import simd
from rilievo.arrays import Array, Floats, Ints

_MIN_CORRELATION = 0.3
# The zero padding of a detail image, which the search and the unused lanes of its vectors read.
_BORDER_PX = 2 * simd.LANE_COUNT


@dataclass(frozen=True)
class PatchMatches:
    """The patches that were matched, with their disparities and uncertainties."""

    patch_indices: Ints  # (M,) indices into the patches
    disparities: Floats  # (M, 2) chart pixels, x then y
    covariances: Floats  # (M, 2, 2) of the disparities, up to a factor; elongated along an image edge


def extract_skin_detail(log_grey: Floats, mask: Floats) -> Floats:
    """Return the padded band-pass detail (pores, freckles, creases), normalised for local contrast.

    Low frequencies are removed because shading changes with head pose. They and the contrast are filtered at half the
    size of the (N, N) float32 `log_grey`, which is that of the `mask` from 0 to 1.
    """
    detail: Array = cv2.GaussianBlur(log_grey, (5, 5), 0.7)
    detail -= cv2.pyrUp(cv2.GaussianBlur(cv2.pyrDown(log_grey), (7, 7), 1))
    variance = cv2.GaussianBlur(cv2.resize(detail * detail, mask.shape, interpolation=cv2.INTER_AREA), (7, 7), 1.5)
    detail *= cv2.pyrUp(mask * cv2.pow(variance + 0.004**2, -0.5))
    return np.asarray(cv2.copyMakeBorder(detail, *(_BORDER_PX,) * 4, cv2.BORDER_CONSTANT))


def match_patches(first: Floats, second: Floats, cells: Ints, cell_px: int, search_radius: int) -> PatchMatches:
    """Locate patches of `first` in `second` with subpixel precision, omitting those without a clear NCC peak.

    Args:
        first: A result of `extract_skin_detail`.
        second: Another one, of the same size.
        cells: (N, 2) column and row of the top left cell of each patch.
        cell_px: The side of a cell.
        search_radius: Maximum disparity along each axis, in pixels; at most 14.
    """
    side = 2 * cell_px
    energies = cv2.sqrBoxFilter(second, cv2.CV_32F, (side, side), anchor=(0, 0), normalize=False)
    inverse_norms: Array = cv2.pow(cv2.max(energies, 1e-6), -0.5)
    peaks, scores = _find_peaks(first, second, inverse_norms, np.ascontiguousarray(cells), cell_px, search_radius + 1)
    (top_left, top, top_right), (left, peak, right), (bottom_left, bottom, bottom_right) = scores
    xx, yy = 2 * peak - left - right, 2 * peak - top - bottom
    xy = (top_right + bottom_left - bottom_right - top_left) / 4
    valid = np.flatnonzero((peak > _MIN_CORRELATION) & (xx > 0) & (xx * yy > xy**2))
    inverse_hessians = invert_matrices(np.array([[xx + 1e-3, xy], [xy, yy + 1e-3]]).T[valid])
    gradients = np.array([right - left, bottom - top]).T[valid] / 2
    subpixel_offsets = np.einsum("nij,nj->ni", inverse_hessians, gradients).clip(-1, 1)
    variances = (1.02 - peak[valid] ** 2) / peak[valid] ** 2 / cell_px**2
    return PatchMatches(valid, peaks[valid] + subpixel_offsets, inverse_hessians * variances[:, None, None])


def invert_matrices(matrices: Floats) -> Floats:
    """Return the inverses of (N, 2, 2) `matrices`, ten times as fast as LAPACK does."""
    (a, c), (b, d) = matrices.T
    return np.asarray(np.array([[d, -c], [-b, a]]) / (a * d - b * c)).T


@njit(cache=True, nogil=True, fastmath=True)
def _find_peaks(
    first: Floats, second: Floats, inverse_norms: Floats, cells: Ints, cell_px: int, radius: int
) -> tuple[Floats, Floats]:
    """Return each patch's (N, 2) best disparity with components below `radius`, and the (3, 3, N) scores around it."""
    span, cell_count = 2 * radius + 1, len(first) // cell_px
    stride = (span + simd.LANE_COUNT - 1) // simd.LANE_COUNT * simd.LANE_COUNT
    # The products of the two latest rows of cells, by the row's parity. The patches are in row-major order.
    products = np.empty((2, cell_count, (span + 2) * stride + 1), np.float32)
    cached_rows, scores = np.full((2, cell_count), -1), np.empty(span * stride, np.float32)
    peaks, neighbourhoods = np.empty((len(cells), 2)), np.empty((3, 3, len(cells)))
    for index in range(len(cells)):
        column, row = cells[index, 0], cells[index, 1]
        for y in range(row, row + 2):
            for x in range(column, column + 2):
                if cached_rows[y % 2, x] != y:
                    cached_rows[y % 2, x] = y
                    corner = (_BORDER_PX + 1 + y * cell_px) * len(first) + _BORDER_PX + 1 + x * cell_px
                    _correlate_cell(first, second, corner, cell_px, radius, stride, products[y % 2, x])
        a, b, c, d = products[0, column], products[0, column + 1], products[1, column], products[1, column + 1]
        left, top = _BORDER_PX + 1 + column * cell_px - radius, _BORDER_PX + 1 + row * cell_px - radius
        for y in range(span):
            for x in range(0, stride, simd.LANE_COUNT):
                offset = y * stride + x
                total = simd.add(simd.load(a, offset), simd.load(b, offset))
                total = simd.add(total, simd.add(simd.load(c, offset), simd.load(d, offset)))
                factors = simd.load(inverse_norms, (top + y) * len(first) + left + x)
                simd.store(scores, offset, simd.multiply_add(total, factors, simd.get_zeros()))
        best, best_score = stride + 1, scores[stride + 1]
        for y in range(1, span - 1):
            for offset in range(y * stride + 1, y * stride + span - 1):
                if scores[np.uint64(offset)] > best_score:
                    best, best_score = offset, scores[np.uint64(offset)]
        peaks[index, 0], peaks[index, 1] = best % stride - radius, best // stride - radius
        inverse_norm = 1 / np.sqrt(a[-1] + b[-1] + c[-1] + d[-1] + 1e-6)
        for y in range(3):
            for x in range(3):
                neighbourhoods[y, x, index] = scores[best + (y - 1) * stride + x - 1] * inverse_norm
    return peaks, neighbourhoods


@njit(cache=True, nogil=True, fastmath=True, inline="always")
def _correlate_cell(
    first: Floats, second: Floats, corner: int, cell_px: int, radius: int, stride: int, products: Floats
) -> None:
    """Write the dot product of the cell at the flat index `corner` for each disparity, and last its sum of squares.

    A vector holds consecutive horizontal disparities. Three vertical ones at once hide the latency of the additions.
    """
    width, energy = len(first), np.float32(0)
    for shift_y in range(0, 2 * radius + 1, 3):
        for shift_x in range(0, stride, simd.LANE_COUNT):
            shift = (shift_y - radius) * width + shift_x - radius
            upper = middle = lower = simd.get_zeros()
            for y in range(cell_px):
                for pixel in range(corner + y * width, corner + y * width + cell_px):
                    value = simd.broadcast(first, pixel)
                    upper = simd.multiply_add(value, simd.load(second, pixel + shift), upper)
                    middle = simd.multiply_add(value, simd.load(second, pixel + shift + width), middle)
                    lower = simd.multiply_add(value, simd.load(second, pixel + shift + 2 * width), lower)
            simd.store(products, shift_y * stride + shift_x, upper)
            simd.store(products, (shift_y + 1) * stride + shift_x, middle)
            simd.store(products, (shift_y + 2) * stride + shift_x, lower)
    top, left = divmod(corner, width)
    for y in range(top, top + cell_px):
        for x in range(left, left + cell_px):
            energy += first[np.uint64(y), np.uint64(x)] ** 2
    products[-1] = energy
