"""Runs a TFLite network with LiteRT."""

from pathlib import Path

from ai_edge_litert.interpreter import Interpreter

from depth_service.inference.pixels import normalize_pixels
from rilievo.arrays import Floats, Pixels
from rilievo.errors import SetupError
from rilievo.server.cores import has_spare_core


class LiteRtSession:
    """A thread-safe network whose input is an image. An interpreter has state, so each call takes its own.

    If a core is spare, the call takes an interpreter with two threads, which is a third faster with equal output.

    Args:
        path: The `.tflite` file.
        size: The side of the input, in pixels.
        input_min: The input value of a black pixel; that of a white one is 1.
    """

    def __init__(self, path: Path, size: int, input_min: float) -> None:
        self._path, self.size, self._input_min = path, size, float(input_min)
        # By core count. They are created on demand, because most photos need none. `pop` and `append` are atomic.
        self._idle: dict[int, list[Interpreter]] = {1: [], 2: []}

    def __call__(self, crop: Pixels) -> list[Floats]:
        """Run the network on a (size, size, 3) RGB crop, and return all of its outputs."""
        core_count = 1 + has_spare_core.get()
        try:
            interpreter = self._idle[core_count].pop()
        except IndexError:
            interpreter = self._load_interpreter(core_count)
        read_input = interpreter.tensor(interpreter.get_input_details()[0]["index"])
        normalize_pixels(crop, self._input_min, read_input().reshape(-1), self.size, 0)
        interpreter.invoke()
        outputs = [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]
        self._idle[core_count].append(interpreter)
        return outputs

    def _load_interpreter(self, core_count: int) -> Interpreter:
        try:
            interpreter = Interpreter(model_content=self._path.read_bytes(), num_threads=core_count)
        except ValueError as error:
            raise SetupError(f"{self._path} is corrupt. Delete it and run `rilievo weights`.") from error
        interpreter.allocate_tensors()
        return interpreter
