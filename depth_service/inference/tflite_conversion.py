"""Converts the part of a TFLite model that lies between given tensors to the layers of `convolution.Network`."""

import io
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from depth_service.geometry.simd import LANE_COUNT
from depth_service.inference.convolution import LAYER_DTYPE, LAYER_FIELDS
from rilievo.arrays import Floats, Ints

_CODES = schema.BuiltinOperator
_TILE_FLOATS, _MIN_TILE_PIXELS = 2048, 12
_MAX_BORDER = 3  # of zeros around an input image, for a 5 x 5 kernel with a stride of 2


@dataclass(frozen=True)
class _Block:
    """The operators that one layer fuses."""

    source: int  # tensor index
    target: int
    residual: int | None = None  # with twice the side of `target`, it is max-pooled
    convolution: Any | None = None  # without this and `depthwise`, the block upsamples `source`
    depthwise: Any | None = None
    slopes: Floats | float = 1.0
    is_padded: bool = False  # whether a border of one pixel surrounds `source`, in place of TFLite's `SAME` padding


class TfliteGraph:
    """The main graph of a serialised TFLite model. It supports only what MediaPipe's BlazeBlock networks use."""

    def __init__(self, content: bytes) -> None:
        self._model = schema.ModelT.InitFromPackedBuf(content, 0)
        self._graph = self._model.subgraphs[0]
        self._producers = {int(operator.outputs[0]): operator for operator in self._graph.operators}

    def read_custom_options(self, operator_index: int) -> dict[str, Any]:
        """Return the options of a custom operator."""
        return dict(flexbuffers.Loads(bytes(self._graph.operators[operator_index].customOptions)))

    def convert_subgraph(self, inputs: Sequence[int], outputs: Sequence[int], retained: Sequence[int] = ()) -> bytes:
        """Return the npz file of the network that computes the tensors at the indices `outputs` from `inputs`.

        The tensors `retained` stay in memory. Their offsets follow those of `inputs` in `tensor_offsets`.
        """
        blocks: dict[int, _Block] = {}
        parts = [part for tensor in outputs for part in self._find_parts(tensor)]
        for tensor, _ in parts:
            self._collect_blocks(tensor, inputs, blocks)
        offsets, memory_size = self._plan_memory(list(blocks.values()), inputs, [*dict(parts), *retained])
        layers, parameters = [], list[Floats]()
        for block in blocks.values():
            values = self._convert_block(block, parameters) | self._locate_tensors(block, offsets)
            layers.append(tuple(values[name] for name in LAYER_FIELDS))
        half_parameters = np.concatenate(parameters, axis=None, dtype=np.float16)
        assert np.array_equal(half_parameters, np.concatenate(parameters, axis=None))
        file = io.BytesIO()
        np.savez(
            file,
            layers=np.array(layers, LAYER_DTYPE),
            parameters=half_parameters,
            memory_size=memory_size,
            tensor_offsets=np.array([offsets[tensor] for tensor in (*inputs, *retained)]),
            output_indices=np.concatenate([offsets[tensor] + indices for tensor, indices in parts], axis=None),
        )
        return file.getvalue()

    def _find_producer(self, tensor: int, *codes: int) -> Any | None:
        """Return the operator that computes `tensor`, if it has one of `codes`."""
        if operator := self._producers.get(tensor):
            code = self._model.operatorCodes[operator.opcodeIndex]
            return operator if max(code.builtinCode, code.deprecatedBuiltinCode) in codes else None
        return None

    def _skip_producer(self, tensor: int, code: int) -> int:
        """Return the input of the operator that computes `tensor` if that has `code`, and otherwise `tensor`."""
        return int(operator.inputs[0] if (operator := self._find_producer(tensor, code)) else tensor)

    def _find_parts(self, tensor: int) -> list[tuple[int, Ints]]:
        """Return layer outputs, and the indices in each that select the flattened values of `tensor` in order."""
        tensor = self._skip_producer(tensor, _CODES.RESHAPE)
        if operator := self._find_producer(tensor, _CODES.CONCATENATION):
            return [part for source in operator.inputs for part in self._find_parts(source)]
        source = self._skip_producer(tensor, _CODES.DEPTH_TO_SPACE)
        (side, channels), block_side = self._get_shape(source), self._get_shape(tensor)[0] // self._get_shape(source)[0]
        indices = np.arange(side * side * channels).reshape(-1, channels)[:, : self._graph.tensors[source].shape[3]]
        return [(source, indices.reshape(side, side, block_side, -1).swapaxes(1, 2))]

    def _collect_blocks(self, target: int, inputs: Sequence[int], blocks: dict[int, _Block]) -> None:
        """Add the block that computes `target` to `blocks`, after those that it depends on."""
        if target not in blocks and target not in inputs:
            block = self._parse_block(target)
            for tensor in (block.source, block.residual or block.source):
                self._collect_blocks(tensor, inputs, blocks)
            blocks[target] = block

    def _parse_block(self, target: int) -> _Block:
        slopes: Floats | float = 1.0
        tensor, residual = target, None
        if activation := self._find_producer(target, _CODES.PRELU, _CODES.RELU):
            tensor = int(activation.inputs[0])
            slopes = self._read_constant(activation.inputs[1]).ravel() if len(activation.inputs) > 1 else 0.0
        elif self._has_fused_relu(target):
            slopes = 0.0
        if addition := self._find_producer(tensor, _CODES.ADD):
            residual, tensor = map(int, addition.inputs)
            if not self._find_producer(tensor, _CODES.CONV_2D, _CODES.RESIZE_BILINEAR):
                residual, tensor = tensor, residual
            for code in (_CODES.PAD, _CODES.MAX_POOL_2D, _CODES.PAD):  # such padding appends channels
                residual = self._skip_producer(residual, code)
        if resize := self._find_producer(tensor, _CODES.RESIZE_BILINEAR):
            return _Block(int(resize.inputs[0]), target, residual)
        convolution = self._find_producer(tensor, _CODES.CONV_2D)
        tensor = self._skip_producer(tensor, _CODES.CONV_2D)
        depthwise = self._find_producer(tensor, _CODES.DEPTHWISE_CONV_2D)
        assert convolution or depthwise
        tensor = self._skip_producer(tensor, _CODES.DEPTHWISE_CONV_2D)
        source = self._skip_producer(tensor, _CODES.PAD)
        return _Block(source, target, residual, convolution, depthwise, slopes, is_padded=source != tensor)

    def _has_fused_relu(self, tensor: int) -> bool:
        operator = self._find_producer(tensor, _CODES.ADD, _CODES.CONV_2D)
        return bool(operator and operator.builtinOptions.fusedActivationFunction == schema.ActivationFunctionType.RELU)

    def _plan_memory(
        self, blocks: Sequence[_Block], inputs: Sequence[int], retained: Sequence[int]
    ) -> tuple[dict[int, int], int]:
        """Return each tensor's offset and the total size. A tensor reuses the first slot that is no longer needed.

        It is centred in that slot, so the thread that computes the top rows and the one that computes the bottom rows
        each keep writing to their own cache lines. Moving a line between cores can cost more than computing it.
        """
        last_uses = {tensor: index for index, block in enumerate(blocks) for tensor in (block.source, block.residual)}
        last_uses |= dict.fromkeys(retained, len(blocks))
        slots: list[dict[int, int]] = []  # the size of each tensor
        for index, tensor in [*zip(itertools.repeat(0), inputs), *enumerate(block.target for block in blocks)]:
            side, channels = self._get_shape(tensor)
            slot = next((slot for slot in slots if all(last_uses[other] < index for other in slot)), None)
            if slot is None:
                slots.append(slot := {})
            slot[tensor] = _round_up((side + _MAX_BORDER * (channels < LANE_COUNT)) ** 2 * channels, 2 * LANE_COUNT)
        offsets, start = dict[int, int](), 0
        for slot in slots:
            offsets |= {tensor: start + (max(slot.values()) - size) // 2 for tensor, size in slot.items()}
            start += max(slot.values())
        return offsets | {inputs[0]: 0}, start  # one thread writes the whole input

    def _locate_tensors(self, block: _Block, offsets: dict[int, int]) -> dict[str, int]:
        """Return the `LAYER_FIELDS` that `_convert_block` omits."""
        residual, residual_channels = -1, 0
        if block.residual is not None:
            side, residual_channels = self._get_shape(block.residual)
            residual = offsets[block.residual if side == self._get_shape(block.target)[0] else block.target]
        tensors = {"source": offsets[block.source], "target": offsets[block.target], "residual": residual}
        return tensors | {"residual_channels": residual_channels}

    def _convert_block(self, block: _Block, parameters: list[Floats]) -> dict[str, int]:
        """Append the block's arrays to `parameters`, and return its `LAYER_FIELDS` without those of its tensors."""
        (source_side, source_channels), (side, channels) = self._get_shape(block.source), self._get_shape(block.target)
        shapes = {"source_side": source_side, "source_channels": source_channels, "side": side, "channels": channels}
        values = dict.fromkeys(LAYER_FIELDS, 0) | shapes | {"depthwise": -1, "weights": -1, "tile_rows": 2}
        if not (first_operator := block.depthwise or block.convolution):
            return values
        if block.depthwise:
            kernel, bias = (self._read_constant(tensor) for tensor in block.depthwise.inputs[1:])
            values["depthwise"] = sum(array.size for array in parameters)
            rows = np.vstack([kernel.reshape(9, -1), bias])
            parameters.append(np.pad(rows, ((0, 0), (0, source_channels - len(bias)))))
        if block.convolution:
            weights, bias = (self._read_constant(tensor) for tensor in block.convolution.inputs[1:])
        else:
            weights, bias = np.eye(len(bias))[:, None, None], np.zeros(len(bias))
        columns = np.c_[bias, np.broadcast_to(block.slopes, len(bias)), weights.reshape(len(bias), -1)]
        columns = np.pad(columns, ((0, channels - len(bias)), (0, 0)))
        values["weights"], patch_length = sum(array.size for array in parameters), weights[0].size
        parameters.append(columns.reshape(-1, LANE_COUNT, 2 + patch_length).transpose(0, 2, 1))
        kernel_side, stride = weights.shape[1], first_operator.builtinOptions.strideW
        border = max((side - 1) * stride + kernel_side - source_side, 0)
        # A tile is one run of pixels, so a larger kernel takes one row. A multiple of 6 pixels fills all blocks.
        row_count = math.ceil(max(_TILE_FLOATS // patch_length, _MIN_TILE_PIXELS) / side)
        row_count = 1 if kernel_side > 1 else _round_up(row_count, 1 if side > 24 else 6 // math.gcd(side, 6))
        return values | {
            "source_side": source_side + border,
            "kernel_side": kernel_side,
            "stride": stride,
            "padding": stride - 1 if block.is_padded else border // 2,
            "run_length": patch_length // kernel_side,
            "tile_rows": row_count,
        }

    def _get_shape(self, tensor: int) -> tuple[int, int]:
        """Return the side and the stored channel count of a (1, side, side, channels) tensor."""
        _, side, _, channels = map(int, self._graph.tensors[tensor].shape)
        return side, _round_up(channels) if tensor in self._producers else channels

    def _read_constant(self, tensor: int) -> Floats:
        info = self._graph.tensors[self._skip_producer(self._skip_producer(tensor, _CODES.DEQUANTIZE), _CODES.DENSIFY)]
        dtype = "<f2" if info.type == schema.TensorType.FLOAT16 else "<f4"
        values = np.frombuffer(self._model.buffers[info.buffer].data, dtype).astype(np.float32)
        if not info.sparsity:
            return values.reshape(info.shape)
        rows = info.sparsity.dimMetadata[-1]  # only the last axis is compressed
        csr_arrays = values, rows.arrayIndices.values, rows.arraySegments.values
        matrix = scipy.sparse.csr_array(csr_arrays, (math.prod(info.shape[:-1]), info.shape[-1]))
        return np.asarray(matrix.toarray()).reshape(info.shape)


def _round_up(count: int, multiple: int = LANE_COUNT) -> int:
    return math.ceil(count / multiple) * multiple
