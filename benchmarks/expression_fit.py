"""Blendshapes at rest, gaze, winks, the pupil distance and the solver's cost.

python -m benchmarks.expression_fit [rest] [gaze] [winks] [pupils] [speed]

London people are fitted by the pack trained without their fold. No pack has seen the congress portraits.
"""

import time
import timeit

import numpy as np
from PIL import Image

from benchmarks.harness import run_sections
from benchmarks.shape_error import LONDON, PEOPLE, fit_people, reconstruct_photos
from rilievo.schemas.blendshapes import BLENDSHAPE_NAMES
from rilievo.schemas.faces import FitOptions
from testkit.engines import get_shared_engine
from testkit.photos import encode_image, read_sample_photo
from testkit.requirements import SHARED
from testkit.winks import BLINK_FRAME_INDICES, compose_wink, load_clip_frames

IPD_MM, MAX_PUPIL_ERROR_MM, MAX_SOLVER_MS = 63.0, 0.6, 0.3
MIN_WINK_RATE, CLOSED_GAP_MM, OPEN_GAP_MM, SMALL_PHOTO_FRACTION = 0.9, 1.0, 3.0, 0.45
UPPER_LID_VERTICES, LOWER_LID_VERTICES = [2311, 4571], [2315, 4572]  # the subject's left, then right
IS_BLINK, IS_GAZE = (np.char.startswith(BLENDSHAPE_NAMES, prefix) for prefix in ("eyeBlink", "eyeLook"))


def measure_rest():
    for expression in ("neutral", "smiling"):
        faces = fit_people(PEOPLE, expression=expression)
        weights = np.array([face.views[0].expression.blendshapes for face in faces])
        median, high = np.percentile(weights[:, ~IS_GAZE].max(axis=1), (50, 90))
        print(f"{expression}: largest weight {median:.2f} (median), {high:.2f} (90th percentile);", end=" ")
        print(f"largest blink {weights[:, IS_BLINK].max():.2f}")


def measure_gaze():
    """The sitters are assumed to look at the camera."""
    errors, blinks = [], []
    for path in sorted(SHARED.glob("data/photos/congress/*.jpg")):
        (view,) = reconstruct_photos([path.read_bytes()]).face.views
        x, y, z = view.pose.camera_in_head - (0, 33, -35)  # from between the eyes
        errors.append(view.expression.gaze.mean(axis=0) - np.degrees(np.arctan2([x, y], [z, np.hypot(x, z)])))
        blinks.append(view.expression.blendshapes[IS_BLINK].max())
    yaw, pitch = np.sqrt(np.mean(np.square(errors), axis=0))
    print(f"gaze: {yaw:.1f} degrees RMS in yaw, {pitch:.1f} in pitch")
    print(f"eyeBlink above 0.5: {np.sum(np.greater(blinks, 0.5))} of {len(blinks)} portraits")


def measure_lid_gaps_mm(pixels, fraction=1.0):
    """Return the (2,) lid gaps of the mesh of the RGB `pixels`, after resizing them by `fraction`."""
    image = Image.fromarray(pixels)
    photo = encode_image(image.resize([round(fraction * side) for side in image.size]))
    vertices = reconstruct_photos([photo]).face.views[0].vertices
    return vertices[UPPER_LID_VERTICES, 1] - vertices[LOWER_LID_VERTICES, 1]


def measure_winks():
    """A wink is correct if one eye of the mesh is closed, and the other open. All winks are composites."""
    paths = sorted(SHARED.glob("data/photos/congress/*.jpg"))
    portraits, clip_names = [np.asarray(Image.open(path).convert("RGB")) for path in paths], list(BLINK_FRAME_INDICES)
    datasets = {
        "GRID": [
            (load_clip_frames(name)[index], name) for name in clip_names for index in (0, 5, 10, 15, 60, 65, 70, 74)
        ],
        "Congress": [(pixels, clip_names[index // 2 % 2]) for index, pixels in enumerate(portraits)],
    }
    for label, cases in datasets.items():
        winks = [compose_wink(pixels, index % 2, name) for index, (pixels, name) in enumerate(cases)]
        for fraction in (1.0, SMALL_PHOTO_FRACTION):
            gaps = np.array([np.roll(measure_lid_gaps_mm(wink, fraction), index) for index, wink in enumerate(winks)])
            correct_count = np.sum((gaps[:, 0] < CLOSED_GAP_MM) & (gaps[:, 1] > OPEN_GAP_MM))
            false_count = sum(measure_lid_gaps_mm(pixels, fraction).min() < OPEN_GAP_MM for pixels, _ in cases)
            print(f"{label} at {fraction:.0%}, of {len(cases)}: {correct_count} winks are correct,", end=" ")
            print(f"{np.sum(gaps[:, 1] < gaps[:, 0] - CLOSED_GAP_MM)} on the wrong side; {false_count} false blinks")
            if fraction == 1 and correct_count < MIN_WINK_RATE * len(cases):
                yield f"{MIN_WINK_RATE:.0%} of the winks of {label}"


def measure_pupils():
    """London's annotated pupils take the depth of the vertices that project nearest to them."""
    with np.load(LONDON / "landmarks189.npz") as annotations:
        pupils_by_person = dict(zip(annotations["ids"], annotations["points"][:, :2], strict=True))
    errors_mm = []
    for person, face in zip(PEOPLE, fit_people(PEOPLE, ipd_mm=IPD_MM), strict=True):
        (view,), pupils_px = face.views, pupils_by_person[person]
        nearest = np.linalg.norm(view.screen[:, :2] - pupils_px[:, None], axis=2).argmin(axis=1)
        points = np.c_[(pupils_px - view.camera.centre) / view.camera.focal_px, (1, 1)] / view.screen[nearest, 2:]
        errors_mm.append(np.linalg.norm(points[0] - points[1]) - IPD_MM)
    rms_mm = np.sqrt(np.mean(np.square(errors_mm)))
    print(f"pupil distance: {rms_mm:.2f} mm RMS, mean {np.mean(errors_mm):+.2f}, at most {np.abs(errors_mm).max():.2f}")
    if rms_mm > MAX_PUPIL_ERROR_MM:
        yield f"a pupil distance within {MAX_PUPIL_ERROR_MM} mm RMS"


def measure_speed():
    pipeline, options = get_shared_engine().default, FitOptions()
    capture = pipeline.detect([read_sample_photo()], options, count_faces=False)
    result, quality = pipeline.fit(capture, options)
    arguments = capture, result, quality, pipeline.pack.template.compute_neutral(result.identity)
    times_s = timeit.repeat(
        lambda: pipeline.expressions.solve_capture(*arguments), timer=time.thread_time, number=1, repeat=500
    )
    print(f"solver: {(time_ms := 1000 * np.median(times_s)):.2f} ms")
    if time_ms > MAX_SOLVER_MS:
        yield f"{MAX_SOLVER_MS} ms for a photo"


if __name__ == "__main__":
    sections = {"rest": measure_rest, "gaze": measure_gaze, "winks": measure_winks}
    run_sections(sections | {"pupils": measure_pupils, "speed": measure_speed})
