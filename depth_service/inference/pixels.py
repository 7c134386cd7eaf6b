"""Converts a crop to the input of a network."""

import numpy as np
from numba import njit

from rilievo.arrays import Floats, Pixels

# The networks miss underexposed faces, so a crop whose maximum is below this level is amplified.
_MIN_PEAK_LEVEL, _MAX_GAIN = 128.0, 10.0


@njit(cache=True, fastmath=True)
def normalize_pixels(crop: Pixels, input_min: float, tensor: Floats, side: int, padding: int) -> None:
    """Write the (size, size, 3) `crop`, scaled to the range from `input_min` to 1, to the start of the flat `tensor`.

    The result is (side, side, 3), with `padding` rows and columns of zeros before the crop, and zeros after it.
    """
    pixels, length, peak = crop.reshape(-1), 3 * len(crop), np.uint8(0)
    for index in range(len(pixels)):
        peak = max(peak, pixels[index])
    amplification = max(1.0, _MIN_PEAK_LEVEL / max(float(peak), _MIN_PEAK_LEVEL / _MAX_GAIN))
    gain, end = np.float32((1 - input_min) / 255 * amplification), 0
    for row in range(len(crop)):
        start = 3 * ((row + padding) * side + padding)
        tensor[end:start] = 0
        end = start + length
        source, target = pixels[row * length : (row + 1) * length], tensor[start:end]
        for index in range(length):
            target[index] = np.float32(source[index]) * gain + np.float32(input_min)
    tensor[end : 3 * side * side] = 0
