"""Downloads MediaPipe's detector, landmark and segmentation networks (Apache-2.0) from Google's own wheel.

Later wheels lack them, and installing this one would pin numpy below 2, so it is only downloaded and unpacked.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from rilievo.errors import SetupError

SEGMENTER = "selfie_segmentation.tflite"
# These are converted for `convolution.Network`, whose file format has the version in their names.
SHORT_RANGE_DETECTOR, FULL_RANGE_DETECTOR = "face_detection_short_range-2.npz", "face_detection_full_range-2.npz"
LANDMARKER = "face_landmark-2.npz"
# The attention landmarker is split at its custom operators.
ATTENTION_TRUNK, ATTENTION_HEADS = "face_attention_trunk-2.npz", "face_attention_heads-2.npz"
ATTENTION_REGIONS = "face_attention_regions.json"
_ATTENTION_MODEL = "face_landmark/face_landmark_with_attention"
# The model in the wheel, and the indices of its input, output and retained tensors.
_CONVERSIONS = {
    SHORT_RANGE_DETECTOR: ("face_detection/face_detection_short_range", [0], [175, 174], []),  # boxes and logits
    FULL_RANGE_DETECTOR: ("face_detection/face_detection_full_range_sparse", [0], [576, 562], []),
    LANDMARKER: ("face_landmark/face_landmark", [0], [213, 210], []),  # the mesh and the face logit
    # The mesh and the face logit; the feature map that the heads crop.
    ATTENTION_TRUNK: (_ATTENTION_MODEL, [0], [186, 710], [35]),
    # From the crops of the lips and both eyes to the lips, then the contour and the iris of each eye.
    ATTENTION_HEADS: (_ATTENTION_MODEL, [199, 200, 201], [697, 700, 703, 704, 707], []),
}
_REGION_OPERATORS = 192, 193, 194
FILE_NAMES = (SEGMENTER, *_CONVERSIONS, ATTENTION_REGIONS)
_WHEEL_SHA256 = "05dc4a9e593655a79558d05d6227d31018c2537a4bd3362b51e230cf22aecfe3"
_PIP_ARGUMENTS = (
    "-m pip download --quiet --disable-pip-version-check --no-cache-dir --no-deps --only-binary=:all: "
    "--platform manylinux_2_28_x86_64 --python-version 3.11 --implementation cp --abi cp311 mediapipe==0.10.21 --dest"
)


def ensure_weights(directory: Path) -> Path:
    """Download the networks into `directory` if any is missing, and return it. Raise `SetupError` on failure."""
    if all((directory / name).is_file() for name in FILE_NAMES):
        return directory
    remedy = "Run `rilievo weights` on a machine that reaches PyPI, and point RILIEVO_WEIGHTS_DIR at a copy."
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            command = [sys.executable, *_PIP_ARGUMENTS.split(), temporary_directory]
            subprocess.run(command, env=_build_pip_environment(), check=True, capture_output=True, text=True)
            _extract_weights(next(Path(temporary_directory).glob("*.whl")), directory)
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().rpartition("\n")[2]
        raise SetupError(f"pip could not download the landmark weights ({cause}). {remedy}") from error
    except OSError as error:
        raise SetupError(f"Cannot write the landmark weights to {directory} ({error.strerror}). {remedy}") from error
    return directory


def _build_pip_environment() -> dict[str, str]:
    """Return `os.environ`, with uv's index as the default for PIP_INDEX_URL. uv accepts `URL` or `NAME=URL`."""
    uv_index = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")
    defaults = {"PIP_INDEX_URL": re.sub(r"^[\w.-]+=", "", uv_index)} if uv_index else {}
    return {**defaults, **os.environ}


def _extract_weights(wheel: Path, directory: Path) -> None:
    if hashlib.sha256(wheel.read_bytes()).hexdigest() != _WHEEL_SHA256:
        raise SetupError("The downloaded mediapipe wheel has the wrong checksum. Check which index pip uses.")
    with zipfile.ZipFile(wheel) as archive:
        files = {SEGMENTER: archive.read(f"mediapipe/modules/selfie_segmentation/{SEGMENTER}")}
        files |= _convert_models(archive)
    for name, content in files.items():
        # The rename is atomic, so a server that starts concurrently never reads a partial file.
        (wheel.parent / name).write_bytes(content)
        (wheel.parent / name).replace(directory / name)


def _convert_models(wheel: zipfile.ZipFile) -> dict[str, bytes]:
    from depth_service.inference.tflite_conversion import TfliteGraph  # slow to import, and only a download needs it

    models = {model for model, *_ in _CONVERSIONS.values()}
    graphs = {model: TfliteGraph(wheel.read(f"mediapipe/modules/{model}.tflite")) for model in models}
    regions = [
        {"indices": options["subset_idxs"], "corners": [options["left_rotation_idx"], options["right_rotation_idx"]]}
        for options in map(graphs[_ATTENTION_MODEL].read_custom_options, _REGION_OPERATORS)
    ]
    files = {name: graphs[model].convert_subgraph(*tensors) for name, (model, *tensors) in _CONVERSIONS.items()}
    return files | {ATTENTION_REGIONS: json.dumps(regions).encode()}
