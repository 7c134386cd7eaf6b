"""Checks of the Dockerfile that need no Docker engine."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

from testkit.requirements import ROOT
from testkit.server import build_environment
from testkit.weights import install_embedding_weights

_BUILD_STAGE, _FINAL_STAGE = (
    [line.split(maxsplit=1) for line in stage.splitlines()[1:] if line and not line.startswith("#")]
    for stage in re.split(r"^FROM ", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)[1:]
)


def test_each_copy_source_exists_in_build_context():
    context_paths = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    copies = [arguments.split() for instruction, arguments in _BUILD_STAGE if instruction == "COPY"]
    sources = [source for paths in copies for source in paths[:-1]]
    assert "pyproject.toml" in sources
    for source in sources:
        assert (ROOT / source).exists(), source
        assert Path(source).parts[0] in context_paths, source


def test_image_does_not_run_as_root():
    assert [arguments for instruction, arguments in _FINAL_STAGE if instruction == "USER"] == ["999"]


def link_pinned_dependencies(prefix):
    """Link this environment's copies of the packages in serve.txt, and no others, into the environment `prefix`.

    pip then finds those requirements satisfied and unpacks nothing, and Python finds their bytecode.
    """
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    site_packages.mkdir(parents=True)
    pins = re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements/serve.txt").read_text(), re.MULTILINE)
    targets = {
        file.parts[0]: distribution.locate_file(file.parts[0])
        for name, version in pins
        for distribution in distributions(name=name)
        if distribution.version == version and name != "pip"  # pip would write through the links to replace these
        for file in distribution.files
    }
    for name in targets.keys() - {"..", "__pycache__"}:
        (site_packages / name).symlink_to(targets[name])


def test_build_stage_installs_rilievo_independent_of_checkout(tmp_path):
    prefix, sources = tmp_path / "installed", tmp_path / "sources"
    sources.mkdir()
    link_pinned_dependencies(prefix)
    env = build_environment(embedding_url=install_embedding_weights().as_uri())
    env |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env |= {"PIP_COMPILE": "false"}
    for instruction, arguments in _BUILD_STAGE:
        arguments = arguments.replace("/opt/rilievo", str(prefix))
        if instruction == "ENV":
            env |= dict(pair.split("=") for pair in shlex.split(arguments))
        elif instruction == "COPY":
            *names, target = arguments.split()
            for name in names:
                (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, sources / target)
        elif instruction == "RUN":
            result = subprocess.run(arguments, shell=True, cwd=sources, env=env, capture_output=True, text=True)
            assert result.returncode == 0, result.stderr[-2000:]
        else:
            assert instruction == "WORKDIR" or (instruction == "ARG" and arguments in env)
    shutil.rmtree(sources)

    assert (prefix / "weights" / "face_landmark-2.npz").is_file()
    assert (prefix / "weights" / "dlib-resnet-1.onnx").is_file()
    program = "import depth_service.api.app, signature_service.app, gateway.app, gateway.jobs.workflows;"
    program += "from rilievo.io import packs; print(*packs.list_builtin_paths())"
    pack_names = subprocess.check_output([prefix / "bin/python", "-c", program], cwd=tmp_path, env=env, text=True)
    assert pack_names.split() == [path.stem for path in sorted((ROOT / "models").glob("*.pack"))]
    # `keys create` creates the tables, which shows that the migrations were installed too.
    command, env = [prefix / "bin/rilievo", "keys", "create"], env | {"RILIEVO_DATA_DIR": str(tmp_path)}
    assert subprocess.check_output(command, cwd=tmp_path, env=env).startswith(b"rlv_")
    shutil.rmtree(prefix)
