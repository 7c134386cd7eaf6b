"""What a command loads, in a new process."""

import os
import subprocess
import sys

from rilievo.sample import read_sample_photo

_COMMAND_SCRIPT = """
import gc, sys
from rilievo_cli.main import main
main(sys.argv[1:], standalone_mode=False)
slow_modules = {f"scipy.{name}" for name in "cluster linalg ndimage optimize sparse spatial special".split()}
print(gc.isenabled(), *sorted(sys.modules.keys() & {*slow_modules, "av", "onnx", "trimesh", "fastapi", "joblib"}))
"""
_KERNEL_SCRIPT = """
import sys, numba, numpy as np
from rilievo_cli.startup import prepare_kernel_loading
prepare_kernel_loading()

@numba.njit(cache=True)
def compute_squared_norm(values):
    return values @ values

result = compute_squared_norm(np.arange(3.0))
print(result, len(compute_squared_norm.stats.cache_hits), "numba.cpython.heapq" in sys.modules)
"""


def run_python(*arguments, **keywords):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, **keywords)


def test_mesh_command_imports_no_slow_library_and_restores_the_collector(tmp_path):
    photo, output = tmp_path / "photo.jpg", tmp_path / "face.glb"
    photo.write_bytes(read_sample_photo())
    result = run_python("-c", _COMMAND_SCRIPT, "mesh", photo, "-o", output)
    assert (result.stdout, result.stderr) == ("True\n", f"Wrote {output}\n")


def test_depth_service_imports_no_scipy_subpackage_before_it_needs_one():
    script = "import sys, depth_service.api.app; print(*{'scipy.spatial', 'scipy.sparse'} & sys.modules.keys())"
    assert run_python("-c", script).stdout == "\n"


def test_compiler_is_set_up_only_after_a_cache_miss(tmp_path):
    (script := tmp_path / "kernel.py").write_text(_KERNEL_SCRIPT)
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    outputs = [run_python(script, env=environment).stdout for _ in range(2)]
    assert outputs == ["5.0 0 True\n", "5.0 1 False\n"]
