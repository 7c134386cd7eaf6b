"""The accuracy of the measurements and of their errors. It needs the fold packs of `python -m training`.

python -m benchmarks.measurements [london] [scale] [scans] [distance]

Each London person is fitted with a pack, and measured with a calibration, that never saw them.
"""

import json
from collections import defaultdict
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import trimesh
from PIL import Image

from benchmarks.harness import run_sections
from depth_service.api.measurements import measure_capture
from depth_service.measurement.landmarks import compute_distances_mm
from depth_service.pipelines.expressions import PRIOR_SCALE_ERROR
from rilievo.schemas.faces import FitOptions
from rilievo.schemas.measurements import CaptureMeasurementOptions
from testkit.clips import add_noise, encode_video
from testkit.engines import get_shared_engine
from testkit.photos import encode_image
from testkit.requirements import SHARED
from testkit.scan_clips import SCANS, render_turn
from testkit.sensors import load_real_head
from training.context import TrainingContext
from training.london import FOLD_COUNT, get_photo_path, read_london_metadata
from training.measurements.references import ANSUR_COLUMNS, IPD_MM, NAMES, read_ansur_means
from training.measurements.regression import fit_calibration
from training.measurements.samples import collect_photo_samples, collect_scan_samples, fit_london_photos

CONTEXT = TrainingContext()
SINGLE_PHOTOS = ("frontal", "smiling", "turned left", "turned right")
IRIS_DIAMETER_MM = 11.7
# The indices in james.ljson of the points whose largest or smallest distance across the face is each measurement.
JAMES_EYES, JAMES_MOUTH = (slice(17, 23), slice(23, 29)), slice(48, 68)


@cache
def cross_validate():
    """Return, by condition and person, the (4, M) values, errors, references and uncorrected values in mm."""
    photos, scans, rows = collect_photo_samples(CONTEXT), collect_scan_samples(CONTEXT), defaultdict(dict)
    for fold in range(FOLD_COUNT):
        calibration = fit_calibration(*([item for item in items if item.fold != fold] for items in (photos, scans)))
        for sample in (item for item in photos + scans if item.fold == fold):
            values = compute_distances_mm(calibration.correct_landmarks(sample.evidence))
            errors = calibration.predict_errors_mm(sample.evidence, values)
            uncorrected = compute_distances_mm(
                calibration.correct_landmarks(replace(sample.evidence, shift_features={}))
            )
            rows[sample.condition][sample.person] = np.array([values, errors, sample.reference_mm, uncorrected])
    return rows


def stack_rows(condition):
    """Return the (4, people, M) array of one condition."""
    return np.stack([row for _, row in sorted(cross_validate()[condition].items())], axis=1)


def compute_rms(values, axis=None):
    return np.sqrt(np.mean(np.square(values), axis=axis))


def describe_errors(differences_mm, errors_mm):
    scores = np.abs(differences_mm) / errors_mm
    sizes = f"RMS {compute_rms(differences_mm):.2f} mm, RMS error_mm {compute_rms(errors_mm):.2f}"
    return f"{sizes}, within 1 and 2 errors {np.mean(scores <= 1):.0%} and {np.mean(scores <= 2):.1%}"


def measure_london():
    """The pupil distance is given, so it is left out of every mean: it would lower the errors for free."""
    for condition in cross_validate():
        values, errors, references, _ = stack_rows(condition)[..., 1:]
        print(f"{condition} ({len(values)}): {describe_errors(values - references, errors)}")
        if np.mean(np.abs(values - references) <= 2 * errors) < 0.9:
            yield f"{condition}: fewer than 90% of the errors are within twice error_mm"
    print("\nRMS and error_mm for frontal, turned and three photos; frontal uncorrected; spread; within 2 errors")
    turned = np.concatenate([stack_rows("turned left"), stack_rows("turned right")], axis=1)
    groups, singles = [stack_rows("frontal"), turned, stack_rows("three photos")], list(map(stack_rows, SINGLE_PHOTOS))
    values, errors, references, _ = np.concatenate(singles, axis=1)
    coverages = np.mean(np.abs(values - references) <= 2 * errors, axis=0)
    for index, name in enumerate(NAMES):
        rows = [group[..., index] for group in groups]
        cells = [f"{compute_rms(row[0] - row[2]):.1f} ({compute_rms(row[1]):.1f})" for row in rows]
        uncorrected = compute_rms(rows[0][3] - rows[0][2])
        print(f"{name:26}", *cells, f"{uncorrected:.2f} {rows[0][2].std():.1f} {coverages[index]:.0%}", sep=" | ")
    print("\nTwo photos of one person: mean absolute difference of all measurements, and without the pupil distance")
    means = []
    for (first_name, first), (second_name, second) in combinations(zip(SINGLE_PHOTOS, singles, strict=True), 2):
        differences = np.abs(first[0] - second[0])
        means.append((differences.mean(), differences[:, 1:].mean()))
        print(f"{first_name} and {second_name}: {means[-1][0]:.2f} and {means[-1][1]:.2f} mm")
    print("all pairs: {:.2f} and {:.2f} mm".format(*np.mean(means, axis=0)))
    if np.mean(means, axis=0)[0] > 1.2:
        yield "two photos differ by more than 1.2 mm on average"


def measure_iris_ratio(person, expression):
    """Return the pupil distance in iris diameters, in a frontal photo."""
    photo = get_photo_path(CONTEXT, person, expression, "front").read_bytes()
    capture = get_shared_engine().default.detect([photo], FitOptions(), count_faces=False, multi_pass=True)
    irises = capture.observations[0].landmarks.irises[..., :2]
    return np.linalg.norm(irises[0, 0] - irises[1, 0]) / np.linalg.norm(irises[:, 1] - irises[:, 3], axis=1).mean()


def measure_scale():
    """London has no true scale, so each source of scale is compared with ANSUR II, and between two photos."""
    fits, ansur, metadata = fit_london_photos(CONTEXT), read_ansur_means(CONTEXT), read_london_metadata(CONTEXT)
    people, columns = sorted(fits), [NAMES.index(name) for name in ANSUR_COLUMNS]
    sexes = np.array([metadata[person]["gender"] for person in people])
    expected = np.array([list(ansur[sex].values()) for sex in sexes])
    # The factors, for the neutral and the smiling photo, from the size that IPD_MM gives to that of each source.
    factors = {
        "prior": [[1 / fits[person][photo][0].scale for person in people] for photo in SINGLE_PHOTOS[:2]],
        "iris": [
            [IRIS_DIAMETER_MM * measure_iris_ratio(person, photo) / IPD_MM for person in people]
            for photo in ("neutral", "smiling")
        ],
        "ANSUR's mean ipd_mm by sex": [expected[:, 0] / IPD_MM] * 2,
    }

    def describe_means(values):
        groups = {"all": values, "female": values[sexes == "female"], "male": values[sexes == "male"]}
        return ", ".join(f"{name} {group.mean(axis=0).round(1)}" for name, group in groups.items())

    print(*ANSUR_COLUMNS, f"\nANSUR II: {describe_means(expected)}")
    for source, (neutral, smiling) in factors.items():
        values = stack_rows("mesh pupils" if source == "prior" else "frontal")[0][:, columns] * np.c_[neutral]
        difference = compute_rms(np.log(neutral) - np.log(smiling))
        print(f"{source}: {describe_means(values)}; two photos differ by {difference:.1%}")
        if source != "iris" and np.abs((values - expected).mean(axis=0)).max() > 5:
            yield f"with the scale from {source}, a mean is more than 5 mm from ANSUR II"
    table = np.genfromtxt(SHARED / "data/ansur/head_measurements.csv", delimiter=",", names=True)
    spreads = [f"{table[column].std() / table[column].mean():.1%}" for column in ANSUR_COLUMNS.values()]
    print(f"The stated error of the prior's scale is {PRIOR_SCALE_ERROR:.0%}; ANSUR II varies by", *spreads)


def measure_files(field, *files, **options):
    """Return the (2, M) values and errors in mm."""
    named_files = [("", data) for data in files]
    result = measure_capture(get_shared_engine(), field, named_files, CaptureMeasurementOptions(**options), None)
    return np.array([(item.value_mm, item.error_mm) for item in result.measurements.values()]).T


def read_james_annotations():
    """Return the measurements in mm that the scan's own 68 landmarks give."""
    document = json.loads((SHARED / "data/scans/james/james.ljson").read_text())
    points = np.array(document["groups"]["LJSON"]["landmarks"]["points"])
    eyes = np.linalg.norm(points[JAMES_EYES[0], None] - points[JAMES_EYES[1]], axis=2)
    mouth = np.linalg.norm(points[JAMES_MOUTH, None] - points[JAMES_MOUTH], axis=2)
    return {"intercanthal_width": eyes.min(), "biocular_width": eyes.max(), "mouth_width": mouth.max()}


def measure_scans():
    """Photos and a video are rendered from each real scan, and compared with the measurements of the scan itself."""
    for name, (file_name, *_) in SCANS.items():
        values, errors = measure_files("scan", (SHARED / "data/scans" / name / file_name).read_bytes())
        print(name, values.round(1), errors.round(1), sep="\n")
        for key, annotated_mm in read_james_annotations().items() if name == "james" else ():
            index = NAMES.index(key)
            print(f"{key}: {values[index]:.1f} +- {errors[index]:.1f} mm, annotated {annotated_mm:.1f}")
        head = load_real_head(f"{name}/{file_name}")[0]
        points = head.vertices[head.triangles].mean(axis=1)
        # The head has the model's scale, so it is compared with its own whole fit.
        whole, cropped = (
            measure_files("scan", trimesh.PointCloud(cloud).export(file_type="ply"))
            for cloud in (points, points[(points[:, 1] > -55) & (points[:, 2] > -65)])
        )
        print(f"{name}, without chin and sides: {describe_errors(cropped[0] - whole[0], cropped[1])}")
        print("   ", (cropped[0] - whole[0]).round(1), cropped[1].round(1))
        frames = list(add_noise(render_turn(name, 35 * np.sin(np.linspace(0, 1.5 * np.pi, 25)))))
        frontal, *turned = (encode_image(Image.fromarray(frames[index])) for index in (0, 8, 24))
        captures = {"frontal": ("image", frontal), "three photos": ("image", frontal, *turned)}
        captures |= {"turned": ("image", turned[0]), "video": ("video", encode_video(frames, preset="veryfast"))}
        for label, capture in captures.items():
            measured, measured_errors = measure_files(*capture, ipd_mm=values[0], check_person=False)
            print(f"{name}, {label}: {describe_errors((measured - values)[1:], measured_errors[1:])}")
            print("   ", (measured - values).round(1))


def measure_distance():
    """One real person from about 15 to 60 cm, without a focal length, against the farthest photo."""
    paths = sorted((SHARED / "data/photos/zoom").glob("*.jpg"))
    results = [measure_files("image", path.read_bytes(), ipd_mm=IPD_MM) for path in paths]
    for path, (values, errors) in zip(paths, results, strict=True):
        print(f"{path.name}: {describe_errors((values - results[-1][0])[1:], errors[1:])}")
        print("   ", (values - results[-1][0]).round(1), errors.round(1))


if __name__ == "__main__":
    np.set_printoptions(linewidth=120, suppress=True)
    run_sections(
        {"london": measure_london, "scale": measure_scale, "scans": measure_scans, "distance": measure_distance}
    )
