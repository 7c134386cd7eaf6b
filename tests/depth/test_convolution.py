"""The fused convolution kernels compute what LiteRT computes from the same model."""

import contextvars
import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from depth_service.inference.convolution import Network
from depth_service.inference.tflite_conversion import TfliteGraph
from rilievo.errors import SetupError
from rilievo.server.cores import has_spare_core
from testkit.engines import get_shared_engine
from testkit.requirements import get_shared_path


def create_crop(seed, size):
    return np.random.default_rng(seed).integers(0, 256, (size, size, 3), np.uint8)


def test_converted_detector_matches_litert(tmp_path):
    model = zipfile.Path(get_shared_path("data/peers/face_landmarker.task"), "face_detector.tflite").read_bytes()
    interpreter = Interpreter(model_content=model)
    interpreter.allocate_tensors()
    outputs = [details["index"] for details in interpreter.get_output_details()]
    (tmp_path / "detector.npz").write_bytes(TfliteGraph(model).convert_subgraph([0], outputs))
    network = Network.load(tmp_path / "detector.npz")
    for seed in range(3):
        crop = create_crop(seed, 128)
        interpreter.set_tensor(0, crop[None].astype(np.float32) / 127.5 - 1)
        interpreter.invoke()
        expected = np.concatenate([interpreter.get_tensor(index) for index in outputs], axis=None)
        np.testing.assert_allclose(network.run(network.create_memory(crop, -1.0)), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["short_range_detector", "full_range_detector", "landmarker", "attention_landmarker"])
def test_second_thread_does_not_change_the_output(name):
    session, context = getattr(get_shared_engine().default.sessions, name), contextvars.copy_context()
    context.run(has_spare_core.set, True)
    for seed in range(20):
        crop = create_crop(seed, session.size)
        for actual, expected in zip(context.run(session, crop), session(crop), strict=True):
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 truncated", b"text"])
def test_corrupt_file_error_names_the_remedy(tmp_path, content):
    (tmp_path / "network.npz").write_bytes(content)
    with pytest.raises(SetupError, match="rilievo weights"):
        Network.load(tmp_path / "network.npz")
