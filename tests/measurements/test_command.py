"""`rilievo measure`, and the table that it writes."""

import csv
import io
from pathlib import Path

import pytest

from rilievo.errors import NoFaceError
from rilievo.io.measurement_tables import encode_measurement_table
from testkit.captures import generate_mesh
from testkit.payloads import write_files
from testkit.photos import make_blank_photo, read_sample_photo


@pytest.fixture(autouse=True)
def reuse_engine(engine, monkeypatch):
    monkeypatch.setattr("rilievo_cli.commands.measure.open_engine", lambda _: (engine, None))


def read_rows(data):
    return {row["name"]: row for row in csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline=""))}


def test_failed_inputs_keep_the_other_rows(cli):
    scan = {"in/head.obj": generate_mesh(0).export(file_type="obj").encode(), "in/skin.MTL": b"map_Kd skin.jpg\r\n"}
    write_files({"in/a/ada.jpg": read_sample_photo(), "in/blank.jpg": make_blank_photo(), "in/skin.jpg": b""} | scan)
    result = cli("measure", "in", "-o", "out/table.csv", "--units", "mm", "--json", status=1)
    rows = read_rows(Path("out/table.csv").read_bytes())
    summary = {name: (row["scale_source"], row["error"]) for name, row in rows.items()}
    assert summary == {"a/ada.jpg": ("prior", ""), "blank.jpg": ("", "no_face"), "head.obj": ("scan", "")}
    first = result.json["results"][0]
    assert float(rows[first["name"]]["nose_width_mm"]) == first["measurements"]["nose_width"]["value_mm"]
    assert [error["code"] for error in result.json["errors"]] == ["no_face"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("head.mtl", b"map_Kd -s 1 1 1 Maps\\Skin.JPG\r\n"),
        ("head.mtl", b'\tbump "C:\\scans\\skin.jpg"\n'),
        ("head.ply", b"ply\nformat ascii 1.0\ncomment TextureFile skin.jpg\r\n"),
        ("head.wrl", b'#VRML V2.0 utf8\ntexture ImageTexture { url [ "skin.jpg" ] }'),
    ],
)
def test_textures_of_scans_get_no_row(cli, name, content):
    texture = "in/maps/skin.jpg" if b"Maps" in content else "in/skin.jpg"
    write_files({f"in/{name}": content, "in/other.obj": b"", "in/head.jpg": b"", texture: b""})
    rows = read_rows(cli("measure", "in", status=1).stdout_bytes)
    assert [name for name in rows if name.endswith(".jpg")] == ["head.jpg"]


def test_ipd_table_scales_each_person(cli):
    write_files({f"people/{name}/photo.jpg": read_sample_photo() for name in ("007", "ada", "bo")})
    write_files({"pupils.csv": b"name,ipd_mm\n007,58\nada/,66.5\nbo,\ncy,60\n"})
    result = cli("measure", "people", "--by-folder", "--ipd-table", "pupils.csv")
    rows = read_rows(result.stdout_bytes)
    assert [rows[name]["interpupillary_distance_mm"] for name in ("007/", "ada/")] == ["58.0", "66.5"]
    assert rows["bo/"]["scale_source"] == "prior"
    assert "lists cy" in result.stderr


def test_ipd_table_is_read_as_spreadsheets_save_it(cli):
    name = "Jose\u0301.jpg"  # as macOS stores it
    write_files(
        {name: read_sample_photo(), "pupils.csv": "Pupils\r\nName; IPD_MM\r\nJosé.jpg ;58,5".encode("utf-8-sig")}
    )
    rows = read_rows(cli("measure", name, "--ipd-table", "pupils.csv").stdout_bytes)
    assert rows[name]["interpupillary_distance_mm"] == "58.5"


@pytest.mark.parametrize(
    ("rows", "status", "cause"),
    [("a.jpg,6.5", 2, "row a.jpg"), ("a.jpg,58,5", 1, "has 3 cells"), ("a.jpg,58\na.jpg,60", 2, "line 3: a.jpg has")],
)
def test_invalid_or_ambiguous_ipd_table_is_rejected(cli, rows, status, cause):
    write_files({"a.jpg": read_sample_photo(), "pupils.csv": f"name,ipd_mm\n{rows}\n".encode()})
    assert cause in cli("measure", "a.jpg", "--ipd-table", "pupils.csv", status=status).stderr


def test_output_cannot_replace_a_photo(cli):
    write_files({"ada.jpg": read_sample_photo()})
    assert "must end in .csv" in cli("measure", "ada.jpg", "-o", "ada.jpg", status=2).stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *(
            (name, f"'{name}")
            for name in ("=1+1.jpg", "+1.jpg", "-a.jpg", "@a.jpg", "\t=a.jpg", "007", "1.e10", "TRUE")
        ),
        *((name, name) for name in ("007.jpg", "007/", 'a,"b";=c\n.mp4', "José/李.heic")),
        ("\udcff.jpg", "'\\udcff.jpg"),
    ],
    ids=ascii,
)
def test_name_stays_text_in_a_spreadsheet(name, expected):
    data = encode_measurement_table([(name, NoFaceError(""))])
    assert list(read_rows(data)) == [expected]
    assert data.startswith(b"\xef\xbb\xbf") != name.isascii()
