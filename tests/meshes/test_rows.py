"""A reader returns every row of a text file, or raises an error that names the line."""

import csv
import gzip
import io
import re
from random import Random

import numpy as np
import pytest

from rilievo.errors import InvalidMeshError
from rilievo.io.archives import write_npy
from rilievo.io.meshes.readers.formats import read_frames
from rilievo.io.meshes.readers.frames import SCAN_LIMITS, SEQUENCE_LIMITS
from testkit import mesh_files
from testkit.requirements import get_shared_path

POINTS = np.random.default_rng(0).uniform(-50, 50, (6, 3)).round(3)
TRIANGLES = np.array([[0, 1, 2], [3, 4, 5]])
PCD_HEADER = "VERSION 0.7\nFIELDS x y z\nSIZE 8 8 8\nTYPE F F F\nPOINTS {}\nDATA {}\n"
TEXT_FILES = {
    "csv": mesh_files.format_rows(POINTS, delimiter=","),
    "csv with header": "Scan 4\nx,y,z\nmm,mm,mm\n" + mesh_files.format_rows(POINTS, delimiter=","),
    "csv with depths": "x,y,depth\n" + mesh_files.format_rows(POINTS, delimiter=","),
    "csv with labels": "label,x,y,z\n" + mesh_files.format_rows(POINTS, "tip,", ","),
    "csv with semicolons": "x;y;z\n" + mesh_files.format_rows(POINTS, delimiter=";"),
    "tsv": mesh_files.format_rows(POINTS, delimiter="\t"),
    "xyz": mesh_files.format_rows(POINTS),
    "pts": "6\n" + mesh_files.format_rows(POINTS),
    "obj": mesh_files.encode_obj(POINTS, TRIANGLES).decode(),
    "off": mesh_files.encode_off(POINTS, TRIANGLES).decode(),
    "ply": mesh_files.encode_ply(POINTS, TRIANGLES).decode(),
    "stl": mesh_files.encode_text_stl(POINTS, TRIANGLES).decode(),
    "vtk": mesh_files.encode_vtk(POINTS, TRIANGLES).decode(),
    "pcd": PCD_HEADER.format(6, "ascii") + mesh_files.format_rows(POINTS),
    "vrml": "#VRML V2.0 utf8\nPointSet { coord Coordinate { point [\n" + mesh_files.format_rows(POINTS) + "] } }\n",
}
INVALID_CELLS = ("n/a", "NULL", "abc", "nan", "-inf", "?", "-", "1.5mm", "(1.5)", "1.2.3", "\u22121.5", "#N/A", "#REF!")
LABELS = ("a;b", "a;b;c", "a,b,c", "a\tb\tc", "#ff0000", '5" mark', "x", "x y z", "1 2 3", "", "C:\\", "a\nb", "&nbsp;")


def read_vertices(data, limits=SCAN_LIMITS):
    return read_frames(data.encode() if isinstance(data, str) else data, "the file", limits).vertices.reshape(-1, 3)


@pytest.mark.parametrize("limits", [SCAN_LIMITS, SEQUENCE_LIMITS], ids=["scan", "sequence"])
def test_semicolon_in_first_label_is_not_the_delimiter(limits):
    vertices = read_vertices(get_shared_path("data/failing/first-row-dropped.csv").read_bytes(), limits)
    assert len(vertices) == 6
    assert vertices[0].tolist() == [12.5, -3.25, 1040.125]


def test_random_labels_never_change_the_vertices():
    random = Random(0)
    for _ in range(1000):
        columns, file = random.sample(["x", "y", "z", "label", "note"], 5), io.StringIO()
        writer = csv.DictWriter(file, columns, delimiter=random.choice(",;\t"))
        writer.writeheader()
        points = POINTS[: random.randint(1, 6)]
        for x, y, z in points.tolist():
            writer.writerow({"x": x, "y": y, "z": z, "label": random.choice(LABELS), "note": random.choice(LABELS)})
        np.testing.assert_allclose(read_vertices(file.getvalue()), points, err_msg=file.getvalue())


@pytest.mark.parametrize("name", TEXT_FILES)
def test_row_with_invalid_cells_is_read_or_its_line_is_named(name):
    random, error_count = Random(0), 0
    np.testing.assert_allclose(read_vertices(TEXT_FILES[name]), POINTS)
    for _ in range(200):
        text, point = TEXT_FILES[name], POINTS[random.choice([0, random.randrange(6)])].tolist()
        line_number = text[: text.index(repr(point[0]))].count("\n") + 1
        # A first line of arbitrary words is a title, so one coordinate stays.
        for value in random.sample(point, random.randint(1, 2)):
            text = text.replace(repr(value), random.choice(INVALID_CELLS))
        try:
            result = len(read_vertices(text.replace("\n", random.choice(["\n", "\r\n"]))))
        except InvalidMeshError as error:
            result, error_count = error.detail, error_count + 1
        assert result == len(POINTS) or re.search(rf"line {line_number}\b", str(result)), (result, text)
    assert error_count > 100


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z\nn/a,n/a,n/a\n1,2,3", "invalid number on line 2"),
        ("frame,vertex,x,y\n0,0,1,2\n0,1,3,4", "no column z"),
        ("NA,NA,NA\n1,2,3", "invalid number on line 1"),
        ("1.5\n1,2,3\n4,5,6", "too few numbers on line 1"),
        ("label,x,y,z\na,1,2,3\nb,,,\nc,4,5,6", "no coordinates on line 3"),
        ("label,x,y,z\na,1,2,3\nb,#,5,6", "invalid number on line 3"),
        ("id,x,y,z\n1,1,2,3\n#2,4,5,6", "comment marker `#` on line 3"),
        ('x,y,z,label\n1,2,3,a\n1,2,3,"b\n4,5,6,c\n', "quote on line 3"),
        ("1 2 3 \\\n4 5 6", "invalid number on line 1"),
        ("x;y;z\n1.5;2;3\n1,234;5;6", "point in a number on line 2 and a comma on line 3"),
        ('v 0 0 0\n"v 1 2 3"\n', "line 2"),
        ("v 0 0 0\nv1 2 3\n", "line 2"),
        ("v 0 0 0\nv\xa01 2 3\n", "line 2"),
        ("v 0 0 0\n\ufeffv 1 2 3\n", "line 2"),
        ("v 0 0 0\n1 2 3\n", "line 2"),
        (TEXT_FILES["off"].replace("6 2 0", "6 1 0"), "more rows than its header declares, from line 10"),
        (TEXT_FILES["ply"].replace("face 2", "face 1"), "more rows than its header declares, from line 18"),
        (TEXT_FILES["pcd"].replace("POINTS 6", "POINTS 3"), "more rows than its header declares, from line 10"),
        (TEXT_FILES["vtk"].replace("POINTS 6", "POINTS 5"), "declares 15 numbers on line 5, but has 18"),
        (TEXT_FILES["stl"].replace("loop\n   vertex", "loop vertex"), "does not start line 3"),
        (mesh_files.encode_ply(POINTS, TRIANGLES, "binary_big_endian").replace(b"face 2", b"face 1"), "13 bytes after"),
        (PCD_HEADER.format(5, "binary").encode() + POINTS.tobytes(), "24 bytes after"),
        (write_npy(POINTS) * 2, "bytes after"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_row_that_cannot_be_read_raises_an_error_with_its_position(text, message):
    with pytest.raises(InvalidMeshError, match=message):
        read_vertices(text)


def test_all_members_of_a_gzip_file_are_read():
    data = b"".join(gzip.compress(mesh_files.format_rows(half).encode()) for half in (POINTS[:3], POINTS[3:]))
    np.testing.assert_allclose(read_vertices(data), POINTS)


def test_normal_columns_are_not_vertices():
    text = "x,y,z,normal_x,normal_y,normal_z\n" + mesh_files.format_rows(np.c_[POINTS, np.ones((6, 3))], delimiter=",")
    np.testing.assert_allclose(read_vertices(text), POINTS)
