"""Exports a trained network as a pack's ONNX graph."""

import io

import numpy as np
import onnx
import torch
from onnx import numpy_helper

_MIN_HALF_PRECISION_SIZE = 4096


def export_onnx(network: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> bytes:
    """Export `network` for `inputs`, a batch of size 1 by input name. Large weights are stored as float16."""
    file, values = io.BytesIO(), tuple(value.float() for value in inputs.values())
    torch.onnx.export(network, values, file, input_names=list(inputs), opset_version=17, dynamo=False)
    model = onnx.load_model_from_string(file.getvalue())
    for tensor in model.graph.initializer:
        array, name = numpy_helper.to_array(tensor), tensor.name
        if array.dtype == np.float32 and array.size >= _MIN_HALF_PRECISION_SIZE:
            # ONNX Runtime evaluates the cast once, when it creates the session.
            tensor.CopyFrom(numpy_helper.from_array(array.astype(np.float16), f"{name}.half"))
            model.graph.node.insert(0, onnx.helper.make_node("Cast", [tensor.name], [name], to=onnx.TensorProto.FLOAT))
    return bytes(model.SerializeToString())
