"""`rilievo evaluate identity` on photos and videos, and its rates by group."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rilievo.errors import InvalidRequestError
from signature_service.evaluation.labels import Labels, read_labels
from signature_service.evaluation.outcomes import Search, SearchOutcomes
from testkit.clips import encode_video
from testkit.payloads import write_files
from testkit.photos import make_blank_photo
from testkit.requirements import get_shared_path


def test_photos_and_videos_are_evaluated_by_group(cli):
    for person in range(1, 5):
        first, second = (get_shared_path(f"data/orl/s{person}/{index}.png").read_bytes() for index in (1, 6))
        video = encode_video([np.asarray(Image.open(io.BytesIO(second)).convert("RGB"))] * 2)
        (directory := Path(f"people/{person}")).mkdir(parents=True)
        (directory / "1.png").write_bytes(first)
        (directory / ("2.png" if person < 4 else "2.mp4")).write_bytes(second if person < 4 else video)
    Path("people/1/3.jpg").write_bytes(make_blank_photo())
    Path("labels.csv").write_text("name,site\n1,north\n2,south\n3,south\n4,south\nabsent,east\n")
    assert "--srr does not apply" in cli("evaluate", "identity", "people", "--srr", 5, status=2).stderr

    write_files(
        {"people/1/1.glb": b"a stray mesh", "people/others/a.png": get_shared_path("data/orl/s9/1.png").read_bytes()}
    )
    run = cli("evaluate", "identity", "people", "--labels", "labels.csv", "--distractors", "people/others", "--json")

    assert "match no directory with captures: 'absent'" in run.stderr
    report = run.json
    assert (report["people"], report["distractors"]) == (4, 1)
    (result,) = report["results"]
    assert [error["code"] for error in report["errors"]] == ["no_face"]
    assert [result[key] for key in ("features", "mated", "non_mated", "found", "dda")] == ["appearance", 5, 10, 0.8, 1]
    assert {label: group["found"] for label, group in result["groups"].items()} == {"site=north": 0.5, "site=south": 1}
    assert Path("det.png").is_file()


def test_tpir_at_fpir_uses_the_quantile_of_non_mated_scores():
    non_mated = [Search(0, False, False, False, score, score) for score in range(100)]
    mated = [Search(1, True, True, True, score, 0) for score in (50, 89.5, 98.5, 200)]
    outcomes = SearchOutcomes.from_searches(non_mated + mated)
    assert outcomes.compute_tpir_at_fpirs() == {"0.001": None, "0.01": 0.5, "0.1": 0.75}


@pytest.mark.parametrize(
    "text",
    [
        "name,site\n001,North\nJosé,South\nbo,South\n",
        "\ufeffSites\r\n\r\nname;site;\r\n001;North;\r\nJosé;South;\r\n;;\r\nbo; SOUTH;\r\n",
        "site\tname\nNorth\t001\nSouth\tJose\u0301\nSouth\tbo\nSouth\tbo\n",
    ],
)
def test_labels_are_read_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text, encoding="utf-8", newline="")
    labels = read_labels(tmp_path / "labels.csv", ["001", "José", "bo"])
    assert labels == Labels({"site=North": [0], "site=South": [1, 2]}, [])


def test_labels_warn_of_unmatched_names_and_ignored_columns(tmp_path):
    (tmp_path / "labels.csv").write_text("name,site,age\n" + "".join(f"{n},north,{n}0\n" for n in range(1, 24)))
    warnings = read_labels(tmp_path / "labels.csv", [f"{n:02}" for n in range(1, 24)]).warnings
    assert [warning.split("labels.csv: ")[1] for warning in warnings] == [
        "column 'age' is ignored, as it has over 12 values.",
        "these names match no directory with captures: '1', '2', '3', '4', '5' and 4 more.",
        "these directories have no row, and are in no group: '01', '02', '03', '04', '05' and 4 more.",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "labels none"),
        (b"name\nada\n", "labels none"),
        (b"name,site\nbo,north\n", "labels none"),
        (b"\xff\xfe", "UTF-8"),
        (b"ada,north\n", "Add a header"),
        (b"name,site\nada,north\nada,south\n", "line 3: 'ada' has other labels"),
        (b"name,site\nada,north, coast\n", "line 2: it has 3 cells"),
        (b"name,site\nada,north\n,south\n", "line 3: the name in column 1 is empty"),
        (b"name,,site\nada,f,north\n", "column 2 has no title"),
    ],
)
def test_unusable_labels_are_rejected_with_the_cause(tmp_path, content, cause):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(InvalidRequestError, match=rf"labels\.csv.*{cause}"):
        read_labels(tmp_path / "labels.csv", ["ada"])
