"""Synthetic depth camera captures of a head, and shapes that have no face."""

from functools import cache

import numpy as np
import trimesh

from depth_service.geometry.cameras import build_head_rotation
from depth_service.geometry.points import compute_triangle_areas, sample_surface
from depth_service.geometry.rasterizer import rasterize_triangles
from depth_service.io.scans import read_scan
from rilievo.io.meshes.mesh import Mesh
from rilievo.schemas.scans import DepthCamera
from testkit.requirements import get_shared_path
from testkit.scans import fit_scan

MM_PER_UNIT = {"james/james.obj": 1, "lee-perry-smith/head_triangulated.obj": 1000}  # of the real scans
REAL_SCANS = tuple(MM_PER_UNIT)
NO_TRIANGLES = np.empty((0, 3), np.int32)


@cache
def load_real_head(name):
    """Return the scan and the (V, 3) vertices of its fit, both in the head frame, in mm at the model's scale."""
    scan = read_scan(get_shared_path(f"data/scans/{name}").read_bytes(), name, DepthCamera())
    fit = fit_scan(scan)
    return Mesh(fit.transform.to_head(scan.vertices), scan.triangles), fit.vertices


def merge_meshes(*meshes):
    offsets = np.cumsum([0] + [len(mesh.vertices) for mesh in meshes[:-1]])
    triangles = [mesh.triangles + offset for mesh, offset in zip(meshes, offsets, strict=True)]
    return Mesh(np.concatenate([mesh.vertices for mesh in meshes]), np.concatenate(triangles).astype(np.int32))


def make_ellipsoid(radii_mm, centre_mm=(0, 0, 0)):
    sphere = trimesh.creation.icosphere(3)
    return Mesh(sphere.vertices * radii_mm + centre_mm, sphere.faces)


def make_box(size_mm, centre_mm=(0, 0, 0)):
    box = trimesh.creation.box(size_mm)
    return Mesh(box.vertices + centre_mm, box.faces)


def add_torso(head):
    return merge_meshes(head, make_ellipsoid((230, 300, 110), (0, -430, -140)))


def sample_camera_pose(rng, distance_mm):
    """Return a function that maps head-frame points to a random camera frame: x right, y down, z forward, in mm."""
    rotation = build_head_rotation(*rng.uniform(-1, 1, 3) * (25, 15, 10)) * np.array([[1], [-1], [-1]])
    translation = distance_mm * np.r_[rng.uniform(-0.1, 0.1, 2), 1]
    return lambda points: points @ rotation.T + translation


def render_depth_mm(mesh, focal_px, width=640, height=480, wall_mm=None):
    """Return the (H, W) depth of a camera-frame mesh, with `wall_mm` or 0 at uncovered pixels."""
    x, y, z = mesh.vertices.T
    screen = np.c_[focal_px * x / z + (width - 1) / 2, focal_px * y / z + (height - 1) / 2, 1 / z]
    inverse_depth = rasterize_triangles(screen, mesh.triangles, width, height, perspective=True).inverse_depth
    is_hit = np.isfinite(inverse_depth) & (inverse_depth > 0)
    return np.where(is_hit, 1 / np.where(is_hit, inverse_depth, 1), wall_mm or 0).astype(np.float64)


def capture_phone_cloud(head, vertices, rng, *, torso, wall, point_count=20_000):
    """Return a single-view cloud in metres (1 to 2 mm of axial noise, 2% outliers), and `vertices` in its frame."""
    distance_mm = rng.uniform(300, 450)
    to_camera, scene = sample_camera_pose(rng, distance_mm), add_torso(head) if torso else head
    if not torso:
        scene = Mesh(head.vertices, head.triangles[(head.vertices[head.triangles, 1] > -130).all(axis=1)])
    wall_mm = distance_mm + rng.uniform(300, 1200) if wall else None
    depth = render_depth_mm(Mesh(to_camera(scene.vertices), scene.triangles), 600, 480, 640, wall_mm)
    rows, columns = np.nonzero(depth)
    if rng.random() < 0.5:  # a low-resolution sensor; otherwise a random subset of the pixels
        stride = round(np.sqrt(len(rows) / point_count))
        selected = np.flatnonzero((rows % stride == 0) & (columns % stride == 0))
    else:
        selected = rng.permutation(len(rows))[:point_count]
    rows, columns = rows[selected], columns[selected]
    z = depth[rows, columns] + rng.normal(0, rng.uniform(1, 2), len(rows))
    z += (rng.random(len(z)) < 0.02) * rng.normal(0, 40, len(z))
    points = np.c_[(columns - 239.5) / 600 * z, (rows - 319.5) / 600 * z, z]
    return Mesh(points / 1000, NO_TRIANGLES), to_camera(vertices) / 1000


def capture_room_depth(head, vertices, rng, distance_mm, wall_mm):
    """Return the (480, 640) depth in mm of a person in a room (600 px focal length), and `vertices` in its frame."""
    to_camera, person = sample_camera_pose(rng, distance_mm), add_torso(head)
    furniture = [
        make_box(rng.uniform(200, 600, 3), np.r_[rng.uniform(-0.4, 0.4, 2) * z, z])
        for z in rng.uniform(distance_mm + 600, max(wall_mm, distance_mm + 700), 3)
    ]
    scene = merge_meshes(Mesh(to_camera(person.vertices), person.triangles), *furniture)
    depth = render_depth_mm(scene, 600, wall_mm=wall_mm)
    return depth + rng.normal(0, 0.5, depth.shape) * (depth / distance_mm), to_camera(vertices)


def make_faceless_scans(rng):
    """Return meshes and point clouds without a face, in mm, by name."""
    sphere = trimesh.creation.icosphere(4)
    radii = 1 + 0.04 * np.sin(sphere.vertices @ rng.normal(0, 5, (3, 10))).sum(axis=1, keepdims=True)
    blob = Mesh(sphere.vertices * (75, 110, 95) * radii, sphere.faces)
    torus = trimesh.creation.torus(*rng.uniform((80, 25), (120, 50)))
    boxes = merge_meshes(*(make_box(rng.uniform(30, 300, 3), rng.normal(0, 200, 3)) for _ in range(12)))
    ground = rng.uniform(-200, 200, (20_000, 2))
    heights = 4 * np.sin(ground @ rng.normal(0, 0.06, (2, 12)) + rng.uniform(0, 7, 12)).sum(axis=1)
    ellipsoid = make_ellipsoid(rng.uniform(70, 110, 3))
    blob_points = sample_surface(blob, compute_triangle_areas(blob), 20_000)
    return {
        "ellipsoid": ellipsoid,
        "lump": blob,
        "noisy lump": Mesh(blob_points + rng.normal(0, 1.5, (20_000, 3)), NO_TRIANGLES),
        "box": make_box(rng.uniform(120, 220, 3)),
        "torus": Mesh(torus.vertices, torus.faces),
        "boxes": boxes,
        "terrain": Mesh(np.c_[ground, heights], NO_TRIANGLES),
        "gaussian cloud": Mesh(rng.normal(0, 40, (10_000, 3)), NO_TRIANGLES),
    }


def encode_pgm(values, max_value, *, plain=False):
    header = f"P{2 if plain else 5}\n# depth\n{values.shape[1]} {values.shape[0]}\n{max_value}\n".encode()
    if plain:
        return header + " ".join(map(str, values.ravel())).encode()
    return header + values.astype(">u2" if max_value > 255 else "u1").tobytes()
