"""A cancelled task stops inside the loops whose length the input determines."""

import asyncio
import contextvars

import numpy as np
import pytest

from depth_service.export import groups
from depth_service.geometry.points import compute_triangle_areas
from rilievo.io import archives
from rilievo.io.meshes.mesh import Mesh
from rilievo.sample import read_sample_photo
from rilievo.schemas.faces import MeshOptions
from rilievo.server.scheduler import Scheduler, TaskState, current_task
from rilievo.server.uploads import Upload
from signature_service.captures import read_capture
from testkit.fits import fit_photos


@pytest.fixture
def task():
    return TaskState(Scheduler(1), "key", is_long=False)


def assert_stops(task, function, *args):
    (context := contextvars.copy_context()).run(current_task.set, task)
    with pytest.raises(asyncio.CancelledError):
        context.run(function, *args)


def test_reading_a_mesh_sequence_stops(task):
    task.is_cancelled = True
    assert_stops(task, read_capture, [Upload("sequence", "a.obj", b"v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3")] * 2)


def test_measuring_a_scan_stops(task):
    task.is_cancelled = True
    assert_stops(task, compute_triangle_areas, Mesh(np.eye(3), np.array([[0, 1, 2]])))


def test_compressing_a_group_stops_after_the_current_face(task, engine, monkeypatch):
    def write_zip(files, *, compress):
        next(iter(files))
        task.is_cancelled = True
        return archives.write_zip(files, compress=compress)

    monkeypatch.setattr(groups, "write_zip", write_zip)
    faces = dict.fromkeys(range(2), fit_photos(read_sample_photo()).face)
    assert_stops(task, groups.encode_scene, faces, None, MeshOptions(format="obj"), engine.default.sessions)
