"""Tests of `rilievo mesh` and `rilievo depth`, and of the directory search that other commands share with them."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image, ImageOps

from rilievo.io.directories import SCAN_SUFFIXES
from rilievo_cli.batch.planning import find_sources
from testkit.captures import generate_scan
from testkit.payloads import write_files
from testkit.photos import SAMPLE_PATH, encode_image, load_sample_image, make_blank_photo, read_sample_photo
from testkit.server_calls import make_face_pack

NO_DETAIL = "--no-detail"
PHOTO = read_sample_photo()


@pytest.fixture
def shared_engine(engine, monkeypatch):
    for command in ("mesh", "depth", "fit", "sequence"):
        monkeypatch.setattr(f"rilievo_cli.commands.{command}.open_engine", lambda _: (engine, None))


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file())


def encode_mirrored_photo(file_format="JPEG"):
    return encode_image(ImageOps.mirror(load_sample_image()), file_format)


@pytest.mark.parametrize(
    ("route", "name", "flags", "params"),
    [
        ("mesh", "a.glb", [], {}),
        ("mesh", "a.PLY", ["--frame", "camera", "--ipd-mm", 70], {"format": "ply", "frame": "camera", "ipd_mm": 70}),
        ("mesh", "a.obj", ["--no-texture", NO_DETAIL], {"format": "obj", "texture": False, "detail": False}),
        ("depth", "a.tif", ["--view", "frontal"], {"format": "tiff", "view": "frontal"}),
        ("depth", "a.png", ["--format", "preview", "--size", 64], {"format": "preview", "size": 64}),
    ],
)
def test_output_file_equals_route_response(cli, api, route, name, flags, params):
    cli(route, SAMPLE_PATH, "-o", name, *flags)
    assert Path(name).read_bytes() == api.post(f"/v1/{route}", params=params, content=PHOTO).content


def test_directory_input_mirrors_tree_and_continues_after_errors(cli):
    write_files(dict.fromkeys(["in/a.jpg", "in/x/b.v2.JPG", "in/notes.txt", "in/._a.jpg"], PHOTO))
    write_files({"in/x/empty.jpg": b"", "in/wall.jpg": make_blank_photo()})
    Path("in/x/loop").symlink_to("..")
    Path("in/gone.jpg").symlink_to("nowhere")
    run = cli("mesh", "in", "-o", "out", "--format", "stl", "--json", NO_DETAIL, status=1)
    assert list_files("out") == ["a.stl", "x/b.v2.stl"]
    assert {error["inputs"][0]: error["code"] for error in run.json["errors"]} == {
        "in/gone.jpg": "invalid_request",
        "in/wall.jpg": "no_face",
        "in/x/empty.jpg": "unsupported_media",
    }
    assert "Failed: in/wall.jpg: The image shows no face" in run.stderr


def test_inputs_with_same_stem_get_distinct_outputs(cli):
    write_files({"a/me.jpg": PHOTO, "a/me.png": encode_mirrored_photo("PNG")})
    write_files({"b/me.jpg": encode_mirrored_photo(), "b/you.jpg": PHOTO})
    inputs = ("a/me.jpg", "a/me.png", "b/me.jpg", "b/you.jpg", "./a/me.jpg")
    run = cli("mesh", *inputs, "-o", "out/", "--json", NO_DETAIL)
    assert list_files("out") == ["a/me.jpg.glb", "a/me.png.glb", "b/me.glb", "you.glb"]
    assert len({Path(result["outputs"][0]).read_bytes() for result in run.json["results"][:3]}) == 3


def test_obj_outputs_have_distinct_textures(cli):
    write_files({"in/my face.jpg": PHOTO, "in/my_face.jpg": encode_mirrored_photo()})
    run = cli("mesh", "in", "-o", "out", "--format", "obj", "--json", NO_DETAIL)
    meshes = [trimesh.load_mesh(result["outputs"][0]) for result in run.json["results"]]
    assert len(list_files("out")) == 6
    assert len({mesh.visual.material.image.tobytes() for mesh in meshes}) == 2


def test_inputs_are_never_overwritten_and_results_only_with_flag(cli):
    photo = encode_image(load_sample_image(), "PNG")
    write_files({"one/me.png": photo, "two/me.jpg": encode_mirrored_photo()})
    assert "is an input" in cli("depth", "one/me.png", "-o", "one/me.png", NO_DETAIL, status=1).stderr
    cli("depth", "one", "-o", "one", NO_DETAIL)
    assert (list_files("one"), Path("one/me.png").read_bytes()) == (["me.png", "me.png.png"], photo)

    cli("depth", "one/me.png", "-o", "out", NO_DETAIL)
    first_output = Path("out/me.png").read_bytes()
    cli("depth", "one/me.png", "-o", "out", NO_DETAIL)
    assert "--overwrite" in cli("depth", "two", "-o", "out", NO_DETAIL, status=1).stderr
    assert cli("depth", "two", "-o", "out", "--skip-existing", "--json").json["skipped"] == 1
    assert Path("out/me.png").read_bytes() == first_output
    cli("depth", "two", "-o", "out", "--overwrite", NO_DETAIL)
    assert Path("out/me.png").read_bytes() != first_output


def test_output_directory_is_excluded_from_input_search(cli):
    write_files({"in/a.jpg": PHOTO})
    for _ in range(2):
        cli("depth", "in", "-o", "in/depth", NO_DETAIL)
    assert list_files("in") == ["a.jpg", "depth/a.png"]


@pytest.mark.parametrize(
    ("command", "file_format", "expected"),
    [
        ("depth", "png", ["a.png"]),
        ("depth", "preview", ["a.png"]),
        ("depth", "tiff", ["a.tiff"]),
        ("mesh", "obj", ["a.mtl", "a.obj", "a_texture.jpg"]),
    ],
)
def test_resumed_run_does_not_take_results_beside_photos_for_photos(cli, shared_engine, command, file_format, expected):
    write_files({"in/a.jpg": PHOTO})
    for skipped_count in (0, 1):
        run = cli(command, "in", "-o", "in", "--format", file_format, "--skip-existing", "--json", NO_DETAIL)
        assert (list_files("in"), run.json["skipped"]) == (["a.jpg", *expected], skipped_count)


@pytest.mark.parametrize(("file_format", "expected"), [("npz", "a.npz"), ("ply", "a.ply.ply")])
def test_resumed_run_does_not_fit_results_beside_scans(cli, shared_engine, file_format, expected):
    write_files({"in/a.ply": generate_scan(0)})
    for skipped_count in (0, 1):
        run = cli("fit", "in", "-o", "in", "--format", file_format, "--skip-existing", "--json")
        assert (set(list_files("in")), run.json["skipped"]) == ({"a.ply", expected}, skipped_count)
    assert len(find_sources([Path("in")], SCAN_SUFFIXES, "file", Path())) == 2


def test_unreadable_directory_fails_alone_and_drive_metadata_is_skipped(cli, shared_engine, monkeypatch):
    write_files(dict.fromkeys(["in/a.jpg", "in/@eaDir/a.jpg/THUMB.jpg", "in/$RECYCLE.BIN/b.jpg", "in/x/c.jpg"], PHOTO))
    monkeypatch.setattr("os.access", lambda path, _: Path(path).name != "x")  # file modes do not restrict root
    run = cli("mesh", "in", "-o", "out", "--json", NO_DETAIL, status=1)
    assert (list_files("out"), [error["inputs"] for error in run.json["errors"]]) == (["a.glb"], [["in/x"]])


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has only UTF-8 file names")
def test_obj_refers_to_sidecars_whose_names_are_not_utf8(cli, shared_engine):
    write_files({os.fsdecode(b"in/Jos\xe9.jpg"): PHOTO})
    cli("mesh", "in", "-o", "out", "--format", "obj", "--json", NO_DETAIL)
    assert b"mtllib Jos\xe9.mtl\n" in Path(os.fsdecode(b"out/Jos\xe9.obj")).read_bytes()


def test_frames_of_two_directories_are_not_interleaved(cli, shared_engine):
    write_files(
        {f"in/part{part}/{n}.jpg": PHOTO if part == 9 else make_blank_photo() for part in (9, 10) for n in "12"}
    )
    cli("sequence", "in", "--together", "-o", "a.npz")
    with np.load("a.npz") as arrays:
        assert arrays["found"].tolist() == [True, True, False, False]


def test_together_and_by_folder_fit_one_face_to_several_photos(cli, api):
    write_files({"in/ada/1.jpg": PHOTO, "in/ada/2.jpg": encode_mirrored_photo(), "in/bo.b/1.jpg": PHOTO})
    cli("mesh", "in", "--by-folder", "-o", "out", NO_DETAIL)
    cli("mesh", "in/ada/1.jpg", "in/ada/2.jpg", "--together", "-o", "ada.glb", NO_DETAIL)
    files = [("image", PHOTO), ("image", encode_mirrored_photo())]
    expected = api.post("/v1/mesh?detail=false", files=files).content
    assert list_files("out") == ["ada.glb", "bo.b.glb"]
    assert Path("out/ada.glb").read_bytes() == Path("ada.glb").read_bytes() == expected


def test_json_offset_converts_png_to_millimetres(cli):
    (result,) = cli("depth", SAMPLE_PATH, "-o", "a.png", "--json", NO_DETAIL).json["results"]
    assert result["warnings"] == result["warning_codes"] == []
    cli("depth", SAMPLE_PATH, "-o", "a.npy", NO_DETAIL)
    steps = np.asarray(Image.open("a.png"))
    np.testing.assert_allclose(np.where(steps, result["offset_mm"] + 0.1 * steps, np.nan), np.load("a.npy"), atol=0.06)


@pytest.mark.parametrize(("command", "output"), [("mesh", "a.glb"), ("mesh", "a.obj"), ("depth", "a.npy")])
def test_json_has_one_code_per_warning(cli, command, output):
    write_files({f"{factor}.jpg": encode_image(load_sample_image().reduce(factor)) for factor in (10, 11)})
    (result,) = cli(command, "10.jpg", "11.jpg", "--together", "-o", output, "--json", NO_DETAIL).json["results"]
    assert (result["warning_codes"], len(result["warnings"])) == (["small_face", "small_face"], 2)


def test_model_option_accepts_pack_file(cli):
    write_files({"wide.pack": make_face_pack("wide", width_scale=1.1)})
    cli("mesh", SAMPLE_PATH, "-o", "a.npz", "--model", "wide.pack", NO_DETAIL)
    with np.load("a.npz") as arrays:
        assert arrays["model"] == "wide"


def test_control_characters_in_file_names_are_escaped(cli):
    write_files({"\x1b[2J.jpg": b""})
    assert "Failed: \\x1b[2J.jpg" in cli("mesh", ".", "-o", "out", status=1).stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("a.jpg -o a.fbx", "must end in one of"),
        ("a.jpg b.jpg -o a.glb", "one file for 2 results"),
        ("a.jpg -o a.glb --format ply", "does not match the extension .glb"),
        ("a.jpg -o b.jpg/out", "not a directory"),
        ("a.jpg -o out --ipd-mm 6", "--ipd-mm: Input should be greater"),
        ("a.jpg -o out --model none", "neither a file nor"),
        ("a.jpg -o out --together --by-folder", "only one of"),
        ("empty -o out", "Found no file"),
    ],
)
def test_usage_error_exits_with_2_and_writes_nothing(cli, arguments, expected_message):
    write_files({"a.jpg": PHOTO, "b.jpg": PHOTO})
    Path("empty").mkdir()
    assert expected_message in cli("mesh", *arguments.split(), status=2).stderr
    assert list_files(".") == ["a.jpg", "b.jpg"]
