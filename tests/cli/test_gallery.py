"""Tests of `rilievo gallery`."""

from pathlib import Path

import pytest
import trimesh

from testkit.captures import IMPOSTOR, generate_npz, generate_scan, generate_vertices, get_population, write_people
from testkit.payloads import write_files
from testkit.photos import read_sample_photo
from testkit.server_calls import make_unique_name


@pytest.fixture
def run_gallery(cli, server, monkeypatch):
    """Returns a function that runs a subcommand on a new gallery of the test server."""
    monkeypatch.setenv("RILIEVO_URL", server.url)
    monkeypatch.setenv("RILIEVO_API_KEY", server.key)
    name = make_unique_name("staff")
    cli("gallery", "create", name)
    return lambda subcommand, *arguments, **options: cli("gallery", subcommand, name, *arguments, **options)


def write_frames(directory, person, capture_index):
    directory.mkdir(parents=True)
    for index, frame in enumerate(generate_vertices(person, capture_index)):
        trimesh.Trimesh(frame, get_population().triangles, process=False).export(directory / f"{index}.ply")
    (directory / "texture.jpg").write_bytes(read_sample_photo())


def test_directory_of_people_is_enrolled_idempotently_and_identified(run_gallery):
    write_people(Path("people"), 8)
    write_frames(Path("people/ada/frames"), 0, 3)
    write_frames(Path("probe"), 1, 4)
    write_files({"people/bo/broken.npz": b"PK", "impostor.npz": generate_npz(IMPOSTOR)})
    Path("people/nobody").mkdir()
    for _ in range(2):
        enrolled = run_gallery("enrol", "people", "--json", status=1).json
    assert [error["inputs"] for error in enrolled["errors"]] == [["people/nobody"], ["people/bo/broken.npz"]]
    assert [result["frames"] for result in enrolled["results"] if result["name"] == "ada"] == [3, 3, 3]
    assert run_gallery("list", "--json").json["gallery"]["samples"] == 17

    match_line, impostor_line = run_gallery("identify", "probe", "impostor.npz").stdout.splitlines()
    assert match_line.startswith("probe/0.ply and 2 more: bo (score")
    assert impostor_line.startswith("impostor.npz: no match")
    assert run_gallery("verify", "bo", "probe", "--json").json["results"][0]["identity"] == "bo"
    run_gallery("verify", "ada", "probe", status=3)
    run_gallery("verify", "ada", "missing.npz", status=1)


def test_erase_removes_people_samples_and_gallery(run_gallery):
    write_files({"a.npz": generate_npz(0), "b.npz": generate_npz(1)})
    run_gallery("enrol", "ada", "a.npz")
    run_gallery("enrol", "bo", "b.npz", "--background")
    assert run_gallery("erase", "ada", "nobody", "bo", status=1).stdout == "Erased ada.\nErased bo.\n"
    (reenrolled,) = run_gallery("enrol", "ada", "a.npz", "--json").json["results"]
    assert run_gallery("list", "--json").json["identities"] == ["ada"]
    run_gallery("erase", "--sample", reenrolled["id"])
    run_gallery("erase", "--all", input="n\n", status=1)
    assert run_gallery("list", "--json").json["gallery"]["samples"] == 0
    run_gallery("erase", "--all", "--yes")
    run_gallery("list", status=1)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("enrol people/ada", "put their name before it"),
        ("enrol people/ada/1.npz people/ada/2.npz", "Put the person's name"),
        ("enrol people", "Choose among image, sequence"),
        ("enrol ada", "not a directory"),
        ("erase", "--all"),
        ("erase ada --all", "--all alone"),
        ("create --selection people/ada/1.npz", "JSON"),
        ("identify people --top 0", "--top"),
    ],
)
def test_ambiguous_arguments_exit_with_2_and_enrol_nobody(run_gallery, arguments, expected_message):
    write_people(Path("people"), 1)
    Path("people/ada/3.jpg").write_bytes(read_sample_photo())
    assert expected_message in run_gallery(*arguments.split(), status=2).stderr
    assert run_gallery("list", "--json").json["gallery"]["samples"] == 0


def test_wildcard_does_not_enrol_everybody_under_the_first_name(run_gallery):
    write_people(Path(), 3)
    names = sorted(path.name for path in Path().iterdir())
    assert "Pass their parent" in run_gallery("enrol", *names, status=2).stderr
    assert run_gallery("list", "--json").json["gallery"]["samples"] == 0


def test_backup_imports_into_data_directory_without_server(cli, run_gallery, monkeypatch):
    write_files({"flat/Zoë.npz": generate_npz(0)})
    run_gallery("enrol", "flat", "--by-file-name")
    run_gallery("export", "-o", "staff.backup", input="open sesame\nopen sesame\n")
    monkeypatch.delenv("RILIEVO_URL")
    monkeypatch.setenv("RILIEVO_DATA_DIR", "data")
    cli("gallery", "import", "copy", "staff.backup", env={"RILIEVO_PASSPHRASE": "not the one"}, status=1)
    cli("gallery", "import", "copy", "staff.backup", env={"RILIEVO_PASSPHRASE": "open sesame"})
    assert cli("gallery", "list", "copy", "--json").json["identities"] == ["Zoë"]


def test_enrol_as_scan_sets_gallery_source_to_scan(run_gallery):
    write_files({"people/ada/head.ply": generate_scan(0)})
    run_gallery("enrol", "people", "--as", "scan")
    assert run_gallery("list", "--json").json["gallery"]["source"] == "scan"
