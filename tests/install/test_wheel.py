"""The wheel, installed outside the checkout and run without a package index.

For speed it reuses this environment's dependencies. `scripts/check-install` starts from an empty environment.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from depth_service.inference.weights import ensure_weights
from rilievo.settings import Settings
from testkit.photos import SAMPLE_PATH, read_sample_photo
from testkit.requirements import ROOT
from testkit.server import Process, build_environment

PACKAGES = {"rilievo", "rilievo_cli", "gateway", "depth_service", "signature_service"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=ROOT, check=True)
    return next(directory.glob("*.whl"))


def test_wheel_contains_only_project_packages_and_their_data(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == PACKAGES
    assert {f"rilievo/builtin_packs/{path.name}" for path in (ROOT / "models").glob("*.pack")} <= names
    assert {path.relative_to(ROOT).as_posix() for path in (ROOT / "gateway/web/static").iterdir()} <= names


def copy_kernel_cache(site_packages):
    """Numba's cache is valid while the source has the same mtime and size. Recompiling would take a minute."""
    for package in PACKAGES:
        for cache_file in (ROOT / package).rglob("*.nb[ic]"):
            module = cache_file.parent.parent / f"{cache_file.name.partition('.')[0]}.py"
            if (installed := site_packages / module.relative_to(ROOT)).exists():
                (installed.parent / "__pycache__").mkdir(exist_ok=True)
                shutil.copy(cache_file, installed.parent / "__pycache__")
                os.utime(installed, ns=(module.stat().st_atime_ns, module.stat().st_mtime_ns))


def test_installed_wheel_serves_photo_video_head_and_gallery_offline(wheel, api, tmp_path):
    expected = api.post("/v1/mesh", content=read_sample_photo()).content
    # This adds the head's kernels to the cache that is copied below, so that they are compiled once for all tests.
    api.post("/v1/mesh?region=head&blendshapes=true", content=read_sample_photo()).raise_for_status()
    venv.create(prefix := tmp_path / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", prefix / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-deps", "--no-index", "--no-compile", wheel], check=True)
    site_packages = next(prefix.glob("lib/*/site-packages"))
    # Python does not read the .pth files inside this directory, so the checkout is not importable.
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    copy_kernel_cache(site_packages)
    weights = shutil.copytree(ensure_weights(Settings().weights_dir), tmp_path / "weights")
    env = build_environment(data_dir=tmp_path / "data", weights_dir=weights, api_key="key")
    env |= {"PIP_NO_INDEX": "1", "PYTHONPATH": ""}

    def run_program(*command, **variables):
        return subprocess.run(command, cwd=tmp_path, env=env | variables, capture_output=True, text=True)

    assert "No module named 'training'" in run_program(prefix / "bin/python", "-c", "import training").stderr
    mesh_command = [prefix / "bin/rilievo", "mesh", SAMPLE_PATH, "-o", "face.glb"]
    assert "RILIEVO_WEIGHTS_DIR" in run_program(*mesh_command, RILIEVO_WEIGHTS_DIR=str(tmp_path / "empty")).stderr
    assert run_program(*mesh_command).stderr == "Wrote face.glb\n"
    assert (tmp_path / "face.glb").read_bytes() == expected

    server = Process([prefix / "bin/rilievo", "serve", "--port", "0"], tmp_path / "log", env, cwd=tmp_path)
    try:
        url = server.start().wait_until_ready()[1]
        result = run_program(prefix / "bin/python", ROOT / "scripts/check_server.py", url, "served.glb")
    finally:
        server.stop()
    assert "features=appearance" in result.stdout, result.stderr
    assert (tmp_path / "served.glb").read_bytes() == expected
