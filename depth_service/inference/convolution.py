"""Runs a network of BlazeBlocks, the layers of MediaPipe's face detectors and landmarkers.

A general runtime makes five passes over memory for one block: the depthwise and the pointwise convolution, the pooling
or padding of the residual, the sum and the activation. These kernels apply all five to a few rows that stay in the L1
cache, which is about 1.5 times as fast.

A tensor is (side, side, channels) float32 in one flat `memory` array. Except in an input image, `channels` is padded
with zeros to a multiple of `LANE_COUNT`. The parameters are float16, as in MediaPipe's files: reading them from memory
takes longer than the arithmetic of the later layers.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numba import njit

from depth_service.geometry.simd import (
    LANE_COUNT,
    add,
    allocate_aligned,
    apply_prelu,
    broadcast,
    fetch_add,
    fill,
    get_zeros,
    load,
    load_half,
    multiply_add,
    store,
    take_maximum,
    yield_processor,
)
from depth_service.inference.pixels import normalize_pixels
from rilievo.arrays import Array, Floats, Ints, Pixels
from rilievo.errors import SetupError
from rilievo.server.cores import has_spare_core, run_in_background

LAYER_FIELDS = (
    "source", "source_side", "source_channels",  # the input's offset in `memory`, and its shape
    "target", "side", "channels",  # likewise for the output
    # `padding` is the zero border above and left of an input image, which `source_side` includes. A depthwise kernel
    # with a stride of 2 is centred on the even pixels if it is 1, and on the odd ones if it is 0.
    "stride", "padding",
    "depthwise",  # the offset in `parameters` of a (3, 3, source_channels) kernel and its bias, or -1
    # The offset of the dense kernel: per 16 channels the bias, the PReLU slopes and `kernel_side` rows of weights. If
    # it is -1, the layer only upsamples its input and adds the residual.
    "weights", "kernel_side", "run_length",  # each row applies to `run_length` consecutive input values
    # The offset of a tensor that is added before the activation, and its channel count, which is 0 if there is none.
    "residual", "residual_channels",  # the offset `target` stands for the max-pooled input
    "tile_rows",  # the number of output rows that are computed together
)  # fmt: skip
LAYER_DTYPE = np.dtype([(name, np.int64) for name in LAYER_FIELDS])
# The counters of a layer: the claimed tiles of its two halves, and the finished tiles. Each has its own cache lines.
_COUNTER_SPACING = 16
COUNTER_STRIDE = 3 * _COUNTER_SPACING
# Up to this side, a layer has more weights than values, so two threads divide its channels and not its rows.
_MAX_CHANNEL_SPLIT_SIDE = 6
_BILINEAR_WEIGHTS = 9 / 16, 3 / 16, 3 / 16, 1 / 16


@dataclass(frozen=True)
class Network:
    """A converted network. It has no state, so it is thread-safe."""

    layers: Array  # (L,) of `LAYER_DTYPE`
    parameters: Array  # float16, viewed as uint16
    memory_size: int  # in floats
    tensor_offsets: Ints  # in `memory`, of the inputs and then of the retained tensors
    output_indices: Ints  # in `memory`, of all outputs' values in order

    @classmethod
    def load(cls, path: Path) -> "Network":
        """Read an npz file with an array for each field."""
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                layers, stored, memory_size, *indices = (arrays[field.name] for field in fields(cls))
        except (ValueError, KeyError, EOFError, BadZipFile) as error:
            raise SetupError(f"{path} is corrupt. Delete it and run `rilievo weights`.") from error
        parameters = allocate_aligned(len(stored) // 2).view(np.float16)
        parameters[:] = stored
        return cls(layers, parameters.view(np.uint16), int(memory_size), *indices)

    def create_memory(self, crop: Pixels, input_min: float) -> Floats:
        """Allocate the memory of one run, with `crop` as the input, scaled to the range from `input_min` to 1."""
        memory: Floats = allocate_aligned(self.memory_size)
        normalize_pixels(crop, input_min, memory, *self._input_layout)  # the first input is at offset 0
        return memory

    @cached_property
    def _input_layout(self) -> tuple[int, int]:
        return int(self.layers[0]["source_side"]), int(self.layers[0]["padding"])

    def run(self, memory: Floats) -> Floats:
        """Run all layers on `memory`, which holds the inputs, and return the concatenated outputs."""
        arguments = self.layers, self.parameters, memory, np.zeros(COUNTER_STRIDE * len(self.layers), np.int64)
        if has_spare_core.get():
            run_in_background(lambda: run_layers(*arguments, True))
        run_layers(*arguments, False)
        return memory[self.output_indices]


@njit(cache=True, nogil=True, error_model="numpy")
def run_layers(layers: Array, parameters: Array, memory: Floats, counters: Ints, is_bottom_up: bool) -> None:
    """Compute the tiles that no other thread has claimed, and return when the last layer is complete.

    A second thread may join at any time or never, with the same arguments and `is_bottom_up`. The result is the same.
    """
    patches = allocate_aligned(max([_get_tile_rows(layer) * layer.side * layer.source_channels for layer in layers]))
    for index in range(len(layers)):
        layer, first_counter = layers[index], COUNTER_STRIDE * index
        tile_rows, group_count = _get_tile_rows(layer), layer.channels // LANE_COUNT
        splits_channels, own_count = tile_rows == layer.side, 0
        tile_count = min(group_count, 2) if splits_channels else (layer.side + tile_rows - 1) // tile_rows
        while own_count < tile_count:
            tile = tile_count - 1 - own_count if is_bottom_up else own_count
            half = int(2 * tile >= tile_count)
            if fetch_add(counters, first_counter + half * _COUNTER_SPACING, 1) >= (tile_count + 1 - half) // 2:
                break
            top, first, end = tile * tile_rows, 0, group_count
            if splits_channels:
                top, first, end = 0, tile * group_count // tile_count, (tile + 1) * group_count // tile_count
            bottom, channel_range = min(top + tile_rows, layer.side), (LANE_COUNT * first, LANE_COUNT * end)
            for row in range(top, bottom):
                if layer.depthwise >= 0 and not (splits_channels and own_count):  # both halves read the same patches
                    _convolve_depthwise(layer, parameters, memory, row, patches, row - top)
                if layer.residual == layer.target:
                    _pool_row(layer, memory, row, channel_range)
                if layer.weights < 0:
                    _upsample_row(layer, memory, row, channel_range)
            if layer.weights >= 0:
                _convolve_dense(layer, parameters, patches, memory, top, bottom, channel_range)
            own_count += 1
        fetch_add(counters, first_counter + 2 * _COUNTER_SPACING, own_count)
        wait_for_count(counters, first_counter + 2 * _COUNTER_SPACING, tile_count)


@njit(inline="always")
def wait_for_count(counters: Ints, index: int, count: int) -> None:
    """Spin until another thread has raised `counters[index]` to `count`."""
    while fetch_add(counters, index, 0) < count:
        yield_processor()


@njit(inline="always")
def _get_tile_rows(layer: Any) -> int:
    return int(layer.side if layer.side <= _MAX_CHANNEL_SPLIT_SIDE else min(layer.tile_rows, layer.side))


@njit(inline="always")
def _convolve_depthwise(
    layer: Any, parameters: Array, memory: Floats, row: int, patches: Floats, patch_row: int
) -> None:
    """Apply the 3 x 3 kernel along one output row, reading each input column once."""
    channels, side, shift = layer.source_channels, layer.source_side, layer.stride - 1
    y, zeros = row * layer.stride + shift - layer.padding, get_zeros()
    has_top, has_bottom = y > 0, y < side - 1
    above, below = -side * channels * has_top, side * channels * has_bottom
    for channel in range(0, channels, LANE_COUNT):
        source, target = layer.source + y * side * channels + channel, patch_row * layer.side * channels + channel
        kernel = layer.depthwise + channel
        top = _load_kernel_row(parameters, kernel, channels) if has_top else (zeros, zeros, zeros)
        middle = _load_kernel_row(parameters, kernel + 3 * channels, channels)
        bottom = _load_kernel_row(parameters, kernel + 6 * channels, channels) if has_bottom else (zeros, zeros, zeros)
        bias = load_half(parameters, kernel + 9 * channels)
        previous = current = bias  # the partial sums for the columns x - 1 and x
        for x in range(side):
            a, b, c = load(memory, source + above), load(memory, source), load(memory, source + below)
            total = multiply_add(a, top[2], multiply_add(b, middle[2], multiply_add(c, bottom[2], previous)))
            previous = multiply_add(a, top[1], multiply_add(b, middle[1], multiply_add(c, bottom[1], current)))
            current = multiply_add(a, top[0], multiply_add(b, middle[0], multiply_add(c, bottom[0], bias)))
            # With a stride of 2, each required column overwrites the one before it.
            store(patches, target + (max(x - 1, 0) + layer.padding >> shift) * channels, total)
            source += channels
        if not layer.padding:
            store(patches, target + (layer.side - 1) * channels, previous)


@njit(inline="always")
def _load_kernel_row(parameters: Array, start: int, channels: int) -> Any:
    return (
        load_half(parameters, start),
        load_half(parameters, start + channels),
        load_half(parameters, start + 2 * channels),
    )


@njit(inline="always")
def _pool_row(layer: Any, memory: Floats, row: int, channel_range: tuple[int, int]) -> None:
    """Write the 2 x 2 maxima of the input to one output row, where they serve as the residual."""
    channels, source_channels, side = layer.channels, layer.source_channels, layer.side
    below = layer.source_side * source_channels
    for channel in range(channel_range[0], min(channel_range[1], source_channels), LANE_COUNT):
        left, target = layer.source + 2 * row * below + channel, layer.target + row * side * channels + channel
        for x in range(side):
            right = left + source_channels
            upper = take_maximum(load(memory, left), load(memory, right))
            lower = take_maximum(load(memory, left + below), load(memory, right + below))
            store(memory, target + x * channels, take_maximum(upper, lower))
            left = right + source_channels


@njit(inline="always")
def _upsample_row(layer: Any, memory: Floats, row: int, channel_range: tuple[int, int]) -> None:
    """Write one row of the sum of the residual and the input, whose side is doubled by bilinear interpolation."""
    side, channels = layer.source_side, layer.channels
    rows = row // 2, min(max(row // 2 + 2 * (row % 2) - 1, 0), side - 1)  # the nearest, and the second nearest
    for x in range(layer.side):
        columns, offset = (x // 2, min(max(x // 2 + 2 * (x % 2) - 1, 0), side - 1)), (row * layer.side + x) * channels
        for channel in range(channel_range[0], channel_range[1], LANE_COUNT):
            total = load(memory, layer.residual + offset + channel)
            for corner in range(4):
                pixel = rows[corner // 2] * side + columns[corner % 2]
                values = load(memory, layer.source + pixel * channels + channel)
                total = multiply_add(fill(_BILINEAR_WEIGHTS[corner]), values, total)
            store(memory, layer.target + offset + channel, total)


@njit(inline="always")
def _convolve_dense(
    layer: Any,
    parameters: Array,
    patches: Floats,
    memory: Floats,
    top: int,
    bottom: int,
    channel_range: tuple[int, int],
) -> None:
    """Convolve `patches`, or the input if the layer has no depthwise kernel, and apply the residual and activation.

    A block of 6 pixels and 16 channels fills the registers of AVX2. An incomplete block repeats its last pixel.
    """
    channels, length, last = layer.channels, layer.run_length, (bottom - top) * layer.side - 1
    step, row_step = layer.source_channels, layer.source_side * layer.source_channels
    output, kernel_side = layer.target + top * layer.side * channels, layer.kernel_side
    residual_channels, inputs, first = layer.residual_channels, patches, 0
    residual_step = channels if layer.residual == layer.target else residual_channels
    residual = layer.residual + top * layer.side * residual_step
    if layer.depthwise < 0:
        inputs, first, step = memory, layer.source + top * layer.stride * row_step, layer.stride * step
    for channel in range(channel_range[0], channel_range[1], LANE_COUNT):
        start = layer.weights + channel * (2 + kernel_side * length)
        for p0 in range(0, last + 1, 6):
            p1, p2, p3 = min(p0 + 1, last), min(p0 + 2, last), min(p0 + 3, last)
            p4, p5 = min(p0 + 4, last), min(p0 + 5, last)
            s0 = s1 = s2 = s3 = s4 = s5 = load_half(parameters, start)
            if channel < residual_channels:
                s0 = add(s0, load(memory, residual + channel + p0 * residual_step))
                s1 = add(s1, load(memory, residual + channel + p1 * residual_step))
                s2 = add(s2, load(memory, residual + channel + p2 * residual_step))
                s3 = add(s3, load(memory, residual + channel + p3 * residual_step))
                s4 = add(s4, load(memory, residual + channel + p4 * residual_step))
                s5 = add(s5, load(memory, residual + channel + p5 * residual_step))
            for y in range(kernel_side):
                for x in range(length):
                    weights = load_half(parameters, start + (2 + y * length + x) * LANE_COUNT)
                    k = first + y * row_step + x
                    s0 = multiply_add(broadcast(inputs, p0 * step + k), weights, s0)
                    s1 = multiply_add(broadcast(inputs, p1 * step + k), weights, s1)
                    s2 = multiply_add(broadcast(inputs, p2 * step + k), weights, s2)
                    s3 = multiply_add(broadcast(inputs, p3 * step + k), weights, s3)
                    s4 = multiply_add(broadcast(inputs, p4 * step + k), weights, s4)
                    s5 = multiply_add(broadcast(inputs, p5 * step + k), weights, s5)
            slopes = load_half(parameters, start + LANE_COUNT)
            store(memory, output + channel + p0 * channels, apply_prelu(s0, slopes))
            store(memory, output + channel + p1 * channels, apply_prelu(s1, slopes))
            store(memory, output + channel + p2 * channels, apply_prelu(s2, slopes))
            store(memory, output + channel + p3 * channels, apply_prelu(s3, slopes))
            store(memory, output + channel + p4 * channels, apply_prelu(s4, slopes))
            store(memory, output + channel + p5 * channels, apply_prelu(s5, slopes))
