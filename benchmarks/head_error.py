"""The distance of whole heads from scans that the head pack never saw, beside that of the mean head.

python -m benchmarks.head_error [scans] [avatars]

Each scan is rendered from the front, and from the front and both sides. Each head is aligned to the scan by a
similarity transform of its face alone. The error is the mean distance of its skin from the scan, by area, over
the vertices that the scan covers for all three heads.
"""

import numpy as np
import trimesh
from PIL import Image
from scipy.spatial import KDTree

from benchmarks.harness import run_sections
from depth_service.fitting.view import ViewParameters
from depth_service.geometry.cameras import FACING_CAMERA, build_head_rotation, estimate_similarity
from depth_service.geometry.rasterizer import rasterize_triangles
from depth_service.head.builder import HeadBuilder
from depth_service.head.model import load_head_model
from rilievo.schemas.faces import FitOptions
from testkit.engines import get_shared_engine
from testkit.photos import encode_image
from testkit.requirements import SHARED
from testkit.sensors import MM_PER_UNIT
from training.render.scene import render_scene
from training.template.skin import find_boundary_edges

SIZE_PX, LOWEST_Y_MM = 720, -85  # below that, the scans end or have collars
BOUNDARY_MM = 6  # a vertex whose nearest point is this near to an edge of the scan is over a part that it lacks


def load_scan(path, mm_per_unit):
    """Return a scene in metres whose origin is inside the skull."""
    mesh = trimesh.load_mesh(path, process=False).apply_scale(mm_per_unit / 1000)
    mesh.visual.material = mesh.visual.material.to_pbr()
    top = mesh.vertices[mesh.vertices[:, 1] > mesh.bounds[1, 1] - 0.15]
    return trimesh.Scene(mesh.apply_translation((0, 0.05, 0) - (top.min(axis=0) + top.max(axis=0)) / 2))


def align_face(face, initial, tree):
    """Return the similarity transform of the (V, 3) `face` onto the scan's samples, by robust ICP from `initial`."""
    transform = estimate_similarity(face, initial)
    for _ in range(25):
        distances, nearest = tree.query(transform[0] * face @ transform[1].T + transform[2])
        inliers = distances < np.percentile(distances, 90)
        transform = estimate_similarity(face[inliers], tree.data[nearest[inliers]])
    return transform


def measure_scene(scene):
    """Return the (3, 2) errors in mm of the mean, one-photo and three-photo heads: all skin, and beyond the face."""
    pipeline, model = get_shared_engine().default, load_head_model()
    scan = trimesh.util.concatenate([trimesh.Trimesh(1000 * part.vertices, part.faces) for part in scene.dump()])
    tree = KDTree(trimesh.sample.sample_surface(scan, 300_000, seed=0)[0])
    views = [
        ViewParameters(
            FACING_CAMERA @ build_head_rotation(yaw, 0, 0), np.zeros(2), 1.6, 0.7, np.zeros(0), (SIZE_PX,) * 2
        )
        for yaw in (0, -90, 90)
    ]
    background = np.full((SIZE_PX, SIZE_PX, 3), (0.7, 0.75, 0.8), np.float32)
    photos = [encode_image(Image.fromarray(render_scene(scene, view, background))) for view in views]
    options = FitOptions(check_person=False)
    faces = [pipeline.reconstruct(files, options, texture=False, for_head=True).face for files in (photos[:1], photos)]
    heads = [
        model.build_mesh(model.mean),
        *(HeadBuilder(face, pipeline.sessions.segmenter).build_mesh() for face in faces),
    ]

    # The initial alignment is that of the scan points which the frontal photo shows at the face's vertices.
    raster = rasterize_triangles(views[0].to_screen(scan.vertices), scan.faces, SIZE_PX, SIZE_PX, perspective=True)
    inner = np.flatnonzero(np.linalg.norm(model.face_mean - (0, 0, -20), axis=1) < 60)
    columns, rows = np.rint(faces[0].views[0].screen[inner, :2]).astype(int).T
    scale, rotation, translation = estimate_similarity(
        faces[0].neutral[inner], raster.interpolate(scan.vertices)[rows, columns]
    )
    on_face = np.flatnonzero(model.point_indices < model.face_vertex_count)[::3]
    is_inferred = np.isin(model.point_indices, model.inferred_indices)
    is_scored = (is_inferred | (model.point_indices < model.face_vertex_count)) & (
        heads[0].vertices[:, 1] > LOWEST_Y_MM
    )
    mean_head = trimesh.Trimesh(heads[0].vertices, model.triangles, process=False)
    areas = np.bincount(model.triangles.ravel(), mean_head.area_faces.repeat(3)) * is_scored
    boundary_tree, distances = KDTree(scan.vertices[find_boundary_edges(scan.faces)].reshape(-1, 3)), []
    for head in heads:
        face = head.vertices[on_face]
        head_scale, head_rotation, offset = align_face(face, scale * face @ rotation.T + translation, tree)
        head_distances, nearest = tree.query(head_scale * head.vertices @ head_rotation.T + offset)
        areas *= boundary_tree.query(tree.data[nearest])[0] > BOUNDARY_MM
        distances.append(head_distances)
    return np.array(
        [[np.average(row, weights=weights) for weights in (areas, areas * is_inferred)] for row in distances]
    )


def report_errors(name, errors):
    """Print the (3, 2) `errors`, and yield a failure unless both heads are closer than the mean head."""
    labels = "mean head", "one photo", "three photos"
    print(
        f"{name}: "
        + "; ".join(
            f"{label} {a:.2f} mm ({b:.2f} beyond the face)" for label, (a, b) in zip(labels, errors, strict=True)
        )
    )
    if errors[1:, 0].max() >= errors[0, 0]:
        yield f"{name}: a fitted head is no closer than the mean head"


def measure_scans():
    """Two real scans. One is bald. The other lacks the back of the head, and its hair counts as error."""
    for path, mm_per_unit in MM_PER_UNIT.items():
        errors = measure_scene(load_scan(SHARED / "data" / "scans" / path, mm_per_unit))
        yield from report_errors(path.partition("/")[0], errors)


def measure_avatars():
    """One artist-made head of each group and sex, without long hair. The face pack, but not the head pack, saw them."""
    paths = {
        path.stem.removeprefix("X_").rpartition("_")[0]: path
        for path in sorted((SHARED / "data" / "heads-valid").glob("*.glb"))
    }
    scenes = [trimesh.load_scene(path, process=False).apply_translation((0, 0.02, 0.07)) for path in paths.values()]
    for scene in (scene for scene in scenes if "hair" in scene.geometry):
        scene.delete_geometry("hair")
    yield from report_errors(f"{len(scenes)} avatars", np.mean([measure_scene(scene) for scene in scenes], axis=0))


if __name__ == "__main__":
    run_sections({"scans": measure_scans, "avatars": measure_avatars})
