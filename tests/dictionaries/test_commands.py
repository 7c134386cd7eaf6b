"""`rilievo train dictionaries` and `rilievo evaluate depth`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from depth_service.dictionary_training.scans import render_scan
from depth_service.sparse_coding.model import Dictionaries
from rilievo.io.packs import read_pack

TRAIN = ("train", "dictionaries", "--atoms", 8, "--threads", 1, "--json")


@pytest.fixture(scope="module")
def dataset(make_scan, tmp_path_factory):
    directory = tmp_path_factory.mktemp("faces")
    for seed in range(3):
        image, points = render_scan([make_scan(seed)], np.eye(3), np.array([0, 10, 0]), 300, relight=True)
        Image.fromarray(image).save(directory / f"{seed}.jpg")
        np.save(directory / f"{seed}.range.npy", points[..., 2])
    (directory / "broken.obj").write_text("not a mesh")
    return directory


@pytest.mark.parametrize(("method", "training_count"), [("jdl", 3), ("cdl", 2)])
def test_train_writes_pack_that_evaluate_scores(cli, dataset, method, training_count):
    result = cli(*TRAIN, dataset, "-o", "packs/mine.pack", "--method", method, "--reference", "1.jpg")
    assert (len(result.json["training"]), len(result.json["validation"])) == (training_count, 3 - training_count)
    assert list(result.json["skipped"]) == [str(dataset / "broken.obj")]
    assert "broken.obj" in result.stderr
    pack = read_pack(Path("packs/mine.pack").read_bytes())
    assert (pack.manifest.name, Dictionaries.from_pack(pack).normalizer.coding.method) == ("mine", method)

    options = "--model", "packs/mine.pack", "--examples", dataset, "--plot", "plot.png", "--json"
    report = cli("evaluate", "depth", dataset, *options).json
    errors = report["errors"]
    assert errors["depth transfer"]["rmse_mm"] < 1e-3  # each face is its own nearest example
    assert list(errors["reference"]) == ["log10", "rmse_mm", "mne_v", "mne_f"]
    assert 0.5 < errors["packs/mine.pack"]["rmse_mm"] < 5
    assert 0.05 < errors["packs/mine.pack"]["mne_v"] < 0.3
    assert [changes[-1] < 0.01 for changes in report["changes_mm"]["packs/mine.pack"]] == [True] * 3
    with Image.open("plot.png") as plot:
        assert len(plot.getcolors(1 << 16)) > 50


def test_nested_validation_faces_and_examples_are_excluded(cli, dataset, tmp_path):
    for directory, pattern in (("all", "[0-2].*"), ("all/held", "0.*")):
        (tmp_path / directory).mkdir()
        for path in dataset.glob(pattern):
            (tmp_path / directory / path.name).symlink_to(path)
    report = cli(*TRAIN, "all", "-o", "mine.pack", "--method", "cdl", "--validation", "all/held").json
    assert (len(report["training"]), report["validation"]) == (3, ["all/held/0.jpg"])
    assert cli("evaluate", "depth", "all", "--examples", "all/held", "--model", "jdl-1", "--json").json["faces"] == 3


def test_evaluate_prints_one_row_per_method(cli, dataset, tmp_path):
    for path in dataset.glob("0.*"):
        (tmp_path / path.name).symlink_to(path)
    rows = cli("evaluate", "depth", ".").stdout.splitlines()[4:]
    assert [row.split("|")[1].strip() for row in rows] == ["reference", "jdl-1", "cdl-1"]


def test_invalid_arguments_report_cause_and_preserve_existing_pack(cli, dataset, tmp_path):
    (tmp_path / "empty").mkdir()
    (old := tmp_path / "old.pack").write_bytes(b"old")
    assert "0 usable face(s)" in cli(*TRAIN, "empty", "-o", old, status=1).stderr
    assert "is no usable face" in cli(*TRAIN, dataset, "-o", old, "--reference", "9.jpg", status=2).stderr
    assert "can be written to" in cli(*TRAIN, dataset, "-o", old / "mine.pack", status=2).stderr
    assert "must end in" in cli("evaluate", "depth", dataset, "--plot", "plot.txt", status=2).stderr
    assert "not 'dictionaries'" in cli("evaluate", "depth", dataset, "--model", "face-1", status=1).stderr
    assert old.read_bytes() == b"old"
