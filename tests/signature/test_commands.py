"""Tests of `rilievo evaluate identity` and `rilievo train selection`."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rilievo.io.archives import write_npy
from signature_service.evaluation.protocols import evaluate_protocol
from testkit.mesh_files import encode_obj, encode_ply
from testkit.payloads import write_files
from testkit.populations import FIRST_IMPOSTOR, SmallPopulation
from testkit.server_calls import make_unique_name

POPULATION = SmallPopulation()
EVALUATE_PLDA = "evaluate identity --json --matcher plda --protocol cross-session"


@pytest.fixture
def run_cli(cli):
    """A function that runs a command line in a directory with the datasets `people` and `others`."""
    for person, session in np.ndindex(6, 3):
        write_files({f"people/{person}/{session}.npz": POPULATION.generate_npz(person, session)})
    for person in range(20):
        write_files({f"others/{person}.npz": POPULATION.generate_npz(FIRST_IMPOSTOR + person, frames=1)})
    return lambda command, **options: cli(*command.split(), **options)


def test_evaluation_prints_tables_and_writes_det_plot(run_cli):
    result = run_cli("evaluate identity people --distractors others --srr 1 --srr 40")
    assert result.stdout.startswith("6 people, 18 captures, 20 distractors")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in result.stdout.splitlines() if "%" in line]
    *rows, header, overall = rows
    assert (header[4:6], overall[:6]) == (["TPIR", "FPIR"], ["all", "18", "20", "100.00%", "100.00%", "0.00%"])
    assert [row[:2] for row in rows] == [["1", "128"], ["40", "4"]] * 2
    assert rows[2][2:] == ["100.00%"] * 6
    assert float(rows[3][2].rstrip("%")) < 100
    with Image.open("det.png") as plot:
        assert plot.width > 600


def test_unrelated_sessions_match_under_10_fold_but_not_cross_session():
    generate = partial(POPULATION.generate_ratios, frames=10)
    people = [[generate(10 * person + session) for session in range(2)] for person in range(8)]
    by_frame = evaluate_protocol(people, [], "10-fold", ["ecoc"], 0.01)["ecoc"]
    by_session = evaluate_protocol(people, [], "cross-session", ["ecoc"], 0.01)["ecoc"]
    assert (len(by_frame.is_rank_one), len(by_session.is_rank_one)) == (160, 16)
    assert by_frame.is_rank_one.mean() > 0.9
    assert by_session.is_rank_one.mean() < 0.5


def test_mated_probes_among_distractors_lower_dda(run_cli):
    write_files({f"others/known/{person}.npz": POPULATION.generate_npz(person, 9) for person in range(5)})
    (row,) = run_cli(f"{EVALUATE_PLDA} people --distractors others --srr 1").json["results"]
    assert row["dda"] == pytest.approx(20 / 25)


def test_distractors_inside_the_dataset_are_not_enrolled(run_cli):
    Path("others").rename("people/others")
    report = run_cli(f"{EVALUATE_PLDA} people --distractors people/others --srr 1").json
    assert (report["people"], report["distractors"], report["results"][0]["dda"]) == (6, 20, 1)


def test_selection_is_written_to_a_new_directory(run_cli):
    report = run_cli("train selection people -n 3 -o new/selection.json --json").json
    assert json.loads(Path("new/selection.json").read_text()) == report


def test_coma_layout_is_evaluated_within_region(run_cli):
    for person in range(3):
        for session, expression in enumerate(("bareteeth", "cheeks_in")):
            for frame, points in enumerate(POPULATION.generate_vertices(person, session), 1):
                path = f"coma/FaceTalk_17072{person}_TA/{expression}/{expression}.{frame:06}.ply"
                write_files({path: encode_ply(points, POPULATION.triangles, "binary_little_endian")})
    write_files({"coma/FaceTalk_170720_TA/.DS_Store": b"\0", "face.npy": write_npy(np.arange(81) < 45)})
    write_files({"face.txt": b"\xef\xbb\xbf# the face\r\n" + "\r\n".join(map(str, range(20, 100))).encode()})
    for region, triangles in (("face.txt", 40), ("face.npy --region-vertices", 32)):
        output = run_cli(f"{EVALUATE_PLDA} coma --srr 2 --region {region}").json
        (row,) = output["results"]
        assert (output["people"], output["captures"]) == (3, 6)
        assert (row["triangles"], row["rank1"], row["dda"]) == (triangles, 1, None)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("evaluate identity others", 2, "captures of 0 people"),
        ("evaluate identity people --distractors bad", 1, "1.obj: The capture does not match the gallery's topology"),
        ("evaluate identity people --region range.txt", 1, "triangle 128; the mesh has 0 to 127"),
        ("evaluate identity people --region bad/1.obj", 1, "contains 'v'"),
        ("evaluate identity people --plot det.doc", 2, "end in .png"),
        ("train selection people", 1, "at most the mesh's 128 triangles"),
    ],
)
def test_invalid_input_fails_with_explanation(run_cli, command, status, message):
    write_files({"bad/1.obj": encode_obj(POPULATION.mean, POPULATION.triangles[1:]), "range.txt": b"[5, 128]"})
    assert message in run_cli(command, status=status).stderr


def test_trained_selection_omits_collapsed_triangle_and_creates_gallery(api, run_cli):
    vertices = POPULATION.generate_vertices(0, 3)
    vertices[1, 1] = vertices[1, 0]
    write_files({"people/0/3.npz": POPULATION.generate_npz(0, vertices=vertices)})
    assert "Left out 1 triangle" in run_cli("train selection people -n 127 -o best.json").stderr
    output = api.put(f"/v1/galleries/{make_unique_name('learned')}", content=Path("best.json").read_bytes())
    assert sorted(output.json()["selection"]) == list(range(1, 128))
