"""Registration of raw scans: two real ones against trimesh's non-rigid ICP, and synthetic ones with ground truth.

python -m benchmarks.scan_fit real        # 20 orientations each, over HTTP; the baseline needs `pip install rtree`
python -m benchmarks.scan_fit synthetic   # 100 ICT-FaceKit heads with hair, shoulders, holes and noise: 1 minute
python -m benchmarks.scan_fit phone       # simulated noisy one-view clouds of the two real scans
python -m benchmarks.scan_fit faceless    # CPU time of rejecting faceless scans, in units of one real fit
"""

import io
import time
from contextlib import suppress

import click
import numpy as np
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from benchmarks.harness import report_failures, run_temporary_server, time_call
from depth_service.geometry.cameras import estimate_similarity
from depth_service.geometry.transforms import SimilarityTransform
from rilievo.errors import BadFitError
from rilievo.io.archives import write_npy
from rilievo.io.meshes.export import export_mesh
from rilievo.io.meshes.mesh import Mesh
from rilievo.io.meshes.readers import read_mesh
from rilievo.schemas.scans import DepthCamera
from testkit import sensors
from testkit.requirements import SHARED
from testkit.scans import get_scan_pipeline
from training.context import TrainingContext
from training.source_scans import ScanDefects, build_kit_head, sample_transform, simulate_scan

MAX_RESIDUAL_MM, MAX_LATENCY_S, MIN_SPEEDUP, MAX_ERROR_MM = 0.5, 2, 5, 1.5
MAX_REJECTION_FITS, MAX_PHONE_ERROR_MM = 3, 3
FIRST_SEED = 5000  # the fitter was developed on lower seeds

main = click.Group(help=__doc__)


def compute_residuals_mm(scan, vertices, triangles):
    """Return the median exact distance to `scan` from the vertices, and that from the triangles' centroids."""
    centroids = vertices[triangles].mean(axis=1)[::4]
    return [np.median(scan.nearest.on_surface(points)[1]) for points in (vertices, centroids)]


def fit_baseline(scan, initial, triangles):
    """Return trimesh's fit and its seconds. It gets the aligned mean face `initial`, and the scan within 25 mm."""
    target = scan.submesh([KDTree(initial).query(scan.triangles_center)[0] < 25], append=True)
    return time_call(trimesh.registration.nricp_amberg, trimesh.Trimesh(initial, triangles, process=False), target)


def time_scan_fit(scan, vertex_count):
    """Return the fitted vertices (V, 3) in the scan's frame, or NaNs if it is rejected, and the CPU seconds."""
    pipeline, vertices, start = get_scan_pipeline(), np.full((vertex_count, 3), np.nan), time.process_time()
    with suppress(BadFitError):
        fit = pipeline.fit_scan(scan)
        vertices = fit.transform.to_scan(fit.vertices)
    return vertices, time.process_time() - start


@main.command("real")
@click.option("--count", default=20)
def measure_real_scans(count):
    template, failures = get_scan_pipeline().pack.template, []
    mean, triangles = template.surface.mean, template.triangles
    with run_temporary_server() as (_, api):
        for name, mm_per_unit in sensors.MM_PER_UNIT.items():
            raw = read_mesh((SHARED / "data/scans" / name).read_bytes(), name)
            scan, fits, times_s = trimesh.Trimesh(mm_per_unit * raw.vertices, raw.triangles), [], []
            for rotation in Rotation.random(count, rng=FIRST_SEED).as_matrix():
                file = export_mesh(Mesh(raw.vertices @ rotation.T, raw.triangles), "ply", {}).data
                response, seconds = time_call(api.post, "/v1/fits?frame=scan", content=file)
                times_s.append(seconds)
                fits.append(
                    mm_per_unit * np.load(io.BytesIO(response.raise_for_status().content))["vertices"] @ rotation
                )
            residuals_mm = np.max([compute_residuals_mm(scan, fit, triangles) for fit in fits], axis=0).round(3)
            deviation_mm = np.linalg.norm(fits - np.median(fits, axis=0), axis=2).mean(axis=1).max()
            initial = SimilarityTransform(*estimate_similarity(mean, fits[0])).to_scan(mean)
            baseline, baseline_s = fit_baseline(scan, initial, triangles)
            baseline_mm = np.round(compute_residuals_mm(scan, baseline, triangles), 3)
            print(
                f"{name}: median {np.median(times_s):.2f} s, max {max(times_s):.2f} s; max residual {residuals_mm} mm,"
            )
            print(f"  vertices within {deviation_mm:.2f} mm; nricp_amberg {baseline_s:.1f} s, {baseline_mm} mm")
            is_slow = max(times_s) > MAX_LATENCY_S or baseline_s < MIN_SPEEDUP * np.median(times_s)
            failures += [name] if is_slow or residuals_mm[0] > min(MAX_RESIDUAL_MM, baseline_mm[0]) else []
    report_failures(failures)


@main.command("synthetic")
@click.option("--count", default=100)
def measure_synthetic_scans(count):
    context, errors_mm, times_s = TrainingContext(), [], []
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        rng = np.random.default_rng(seed)
        identity, expression = rng.standard_normal(100), context.kit.sample_expression(rng) * (seed % 2)
        head, expected = build_kit_head(context, identity, expression)
        scan, transform = simulate_scan(head, ScanDefects.sample(rng), rng), sample_transform(rng)
        vertices, seconds = time_scan_fit(Mesh(transform.to_scan(scan.vertices), scan.triangles), len(expected))
        times_s += [seconds] if np.isfinite(vertices).all() else []
        errors_mm.append(np.linalg.norm(transform.to_head(vertices) - expected, axis=1))
    for label, subset in (("neutral", np.array(errors_mm[::2])), ("with an expression", np.array(errors_mm[1::2]))):
        means = subset.mean(axis=1)
        print(
            f"{label}: {np.isnan(means).sum()} of {len(subset)} rejected; mean {np.nanmean(means):.2f} mm, worst scan "
            f"{np.nanmax(means):.2f} mm; {(subset < MAX_ERROR_MM).mean():.0%} of vertices within {MAX_ERROR_MM} mm"
        )
    print(f"CPU: median {np.median(times_s):.2f} s, max {max(times_s):.2f} s")
    report_failures([] if np.mean(errors_mm) < MAX_ERROR_MM else [f"no rejection, mean error < {MAX_ERROR_MM} mm"])


@main.command("phone")
@click.option("--count", default=80)
def measure_phone_clouds(count):
    errors_mm, times_s = [], []
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        head, rng = sensors.load_real_head(sensors.REAL_SCANS[seed % 2]), np.random.default_rng(seed)
        cloud, expected = sensors.capture_phone_cloud(*head, rng, torso=bool(seed & 2), wall=bool(seed & 4))
        vertices, seconds = time_scan_fit(cloud, len(expected))
        errors_mm.append(1000 * np.linalg.norm(vertices - expected, axis=1).mean())
        times_s.append(seconds)
    print(
        f"{np.isnan(errors_mm).sum()} of {count} rejected; distance to the clean scan's fit: median "
        f"{np.nanmedian(errors_mm):.2f} mm, max {np.nanmax(errors_mm):.2f} mm; "
        f"CPU: median {np.median(times_s):.2f} s, max {max(times_s):.2f} s"
    )
    report_failures(
        [] if np.max(errors_mm) < MAX_PHONE_ERROR_MM else [f"no rejection, error < {MAX_PHONE_ERROR_MM} mm"]
    )


def measure_request(files, camera, repeats):
    """Return the median CPU seconds to read and fit `files` as one request, and the number of fitted faces."""
    times_s, face_count = [], 0
    for _ in range(repeats):
        start = time.process_time()
        with suppress(BadFitError):
            fits, _ = get_scan_pipeline().fit_scans([(f"{index}", data) for index, data in enumerate(files)], camera)
            face_count = sum(fit is not None for fit in fits)
        times_s.append(time.process_time() - start)
    return np.median(times_s), face_count


@main.command("faceless")
@click.option("--repeats", default=3)
@click.option("--request-size", default=300)
def measure_faceless_scans(repeats, request_size):
    """Meshes and clouds are compared with the faster real scan, and a depth image with one of a person in a room."""
    rng, no_camera, failures = np.random.default_rng(FIRST_SEED), DepthCamera(), []
    faces = [(SHARED / "data/scans" / name).read_bytes() for name in sensors.REAL_SCANS]
    faceless = (SHARED / "data/failing/faceless-scan.ply").read_bytes()
    room = (SHARED / "data/failing/depth-room-control-1mm.png").read_bytes()
    empty_room, _ = sensors.capture_room_depth(sensors.make_ellipsoid((75, 110, 95)), np.zeros((1, 3)), rng, 600, 2500)
    cases = [("faceless-scan.ply", faceless, faces, no_camera)]
    for name, mesh in sensors.make_faceless_scans(rng).items():
        data = export_mesh(mesh, "ply", {}).data if len(mesh.triangles) else write_npy(mesh.vertices)
        cases.append((name, data, faces, no_camera))
    cases.append(("room", write_npy(empty_room.astype(np.uint16)), [room], DepthCamera(fx=600)))
    measure_request(faces[:1], no_camera, 1)  # loads the compiled kernels
    for name, data, references, camera in cases:
        fit_s = min(measure_request([reference], camera, repeats)[0] for reference in references)
        rejection_s, face_count = measure_request([data], camera, repeats)
        print(f"{name}: {rejection_s:.2f} s, {rejection_s / fit_s:.1f} fits of {fit_s:.2f} s; {face_count} faces")
        failures += [name] if face_count or rejection_s > MAX_REJECTION_FITS * fit_s else []
    fit_s = measure_request(faces[:1], no_camera, repeats)[0]
    mixed = [faceless if index % 30 else faces[0] for index in range(request_size)]
    for name, files in {"faceless": [faceless] * request_size, "mixed": mixed}.items():
        request_s, face_count = measure_request(files, no_camera, 1)
        print(f"{len(files)} scans, {name}: {request_s:.1f} s, {request_s / fit_s:.0f} fits; {face_count} faces")
        failures += [name] if face_count != files.count(faces[0]) or request_s > len(files) * fit_s else []
    report_failures(failures)


if __name__ == "__main__":
    main()
