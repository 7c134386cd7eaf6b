"""The shape error of meshes of real people, by the judges in ../shared.

python -m benchmarks.shape_error [methods] [photos] [outdoors] [steadiness] [expressions] [strangers]

Each London person is fitted by the pack trained without their fold, which `python -m training` writes to
build/training. The scans and the zoom photos, which are in no pack's training data, are fitted by the built-in pack.
"""

from dataclasses import replace
from functools import cache
from itertools import chain, combinations, pairwise, permutations

import av
import cv2
import numpy as np
import trimesh

from benchmarks.harness import import_judge, run_sections
from depth_service.geometry.cameras import estimate_similarity
from depth_service.morphable_model.face_pack import FacePack
from depth_service.pipelines.photos import PhotoPipeline
from rilievo.errors import InvalidRequestError
from rilievo.io.meshes.mesh import compute_vertex_normals
from rilievo.io.packs import read_pack
from rilievo.schemas.blendshapes import BLENDSHAPE_NAMES
from rilievo.schemas.faces import FitOptions
from testkit.engines import get_shared_engine
from testkit.fits import compute_aligned_error_mm
from testkit.requirements import SHARED
from training.context import TrainingContext
from training.london import assign_folds, read_london_metadata

profile_error, scan_error = map(import_judge, ("profile_error", "scan_error"))

LONDON, THREE_VIEWS = SHARED / "data/london", ("front", "left_3quarter", "right_3quarter")
EXPRESSIONS, SIDES = ("neutral", "smiling"), ("left", "right")
FOLD_BY_PERSON = assign_folds(TrainingContext())
PEOPLE = sorted(FOLD_BY_PERSON)
DEFAULT_METHOD = "with the dictionary stage (default)"
# The fit's options. `without` names a network of the pack that is disabled.
METHODS = {
    "landmark fit": {"without": "prior"},
    "detail=false": {"detail": False},
    "with the prior": {"without": "relief"},
    DEFAULT_METHOD: {},
    "reference": {"method": "reference"},
    "jdl": {"method": "jdl"},
    "cdl": {"method": "cdl"},
}


@cache
def load_fold_pack(fold):
    return FacePack.from_pack(read_pack(TrainingContext().get_fold_pack_path(fold).read_bytes()))


@cache
def build_pipeline(fold, method, without):
    """Return a pipeline on the pack of `fold`, or on the built-in pack if `fold` is None or `method` fixes it."""
    builtin = get_shared_engine().get_pipeline(None, method)
    pack = builtin.pack if fold is None or builtin.dictionaries else load_fold_pack(fold)
    pack = replace(pack, prior_weights=None) if without == "prior" else pack
    pipeline = PhotoPipeline.from_pack(builtin.sessions, pack)
    if without == "relief":
        pipeline.fitter.shape_prior.sessions["relief"] = lambda inputs: np.zeros(inputs["picture"].shape[1:3], "f")
    return replace(pipeline, dictionaries=builtin.dictionaries)


def reconstruct_photos(photos, person=None, without=None, **options):
    fit_options = FitOptions(**options)
    pipeline = build_pipeline(FOLD_BY_PERSON.get(person), fit_options.method, without)
    return pipeline.reconstruct(photos, fit_options, texture=False)


def read_photos(person, views=("front",), expression="neutral"):
    return [(LONDON / person / f"{expression}_{view}.jpg").read_bytes() for view in views]


def fit_people(people, views=("front",), expression="neutral", **options):
    return [reconstruct_photos(read_photos(person, views, expression), person, **options).face for person in people]


def build_camera_mesh(face):
    return trimesh.Trimesh(face.views[0].vertices, face.triangles, process=False)


def compute_profile_errors_mm(faces, people, sides=SIDES):
    """Return each person's profile error, averaged over `sides`."""
    errors = [
        [profile_error.profile_error(mesh, LONDON / person / f"neutral_{side}_profile.jpg") for side in sides]
        for mesh, person in zip(map(build_camera_mesh, faces), people, strict=True)
    ]
    return np.mean(errors, axis=1)


def compute_scan_errors(**options):
    """Return the scan errors in mm and the scan normal errors in radians, each with one value per rendered scan."""
    paths = sorted(SHARED.glob("judges/pairs/*/*.jpg"))
    meshes = {path: build_camera_mesh(reconstruct_photos([path.read_bytes()], **options).face) for path in paths}
    return np.transpose([scan_error.scan_error(meshes[path], path.with_name("face.npz")) for path in paths])[[0, 2]]


@cache
def fit_frontal_photos(method):
    """Return the faces from everyone's neutral frontal photo, and their profile errors in mm."""
    faces = fit_people(PEOPLE, **METHODS[method])
    return faces, compute_profile_errors_mm(faces, PEOPLE)


@cache
def fit_three_photos(expression):
    return fit_people(PEOPLE, THREE_VIEWS, expression, check_person=False)


def compute_stereo_errors(face, reference):
    """Return the RMS depth error in mm and the mean normal error in radians, within 85 mm of the nose tip."""
    actual, expected = face.views[0].vertices, reference.views[0].vertices
    is_central = np.linalg.norm(get_shared_engine().default.pack.template.surface.mean, axis=1) < 85
    scale, rotation, translation = estimate_similarity(actual[is_central], expected[is_central])
    aligned, normals = scale * actual @ rotation.T + translation, compute_vertex_normals(expected, face.triangles)
    cosines = (compute_vertex_normals(aligned, face.triangles) * normals).sum(axis=1)[is_central]
    depths_mm = ((aligned - expected) * normals).sum(axis=1)[is_central]
    return np.sqrt(np.mean(depths_mm**2)), np.arccos(cosines.clip(-1, 1)).mean()


def format_mean(values, digits=3):
    """Format the mean of `values` and its standard error."""
    return f"{np.mean(values):.{digits}f} +- {np.std(values, ddof=1) / np.sqrt(len(values)):.{digits}f}"


def report_errors(label, errors_mm, max_mm):
    """Print the mean, also without the even-indexed people used for tuning. Return the missed targets."""
    print(f"{label}: {format_mean(errors_mm)} mm (not used for tuning: {format_mean(errors_mm[1::2])})", flush=True)
    return [f"{label} is {np.mean(errors_mm):.3f} mm; the maximum is {max_mm}"] if np.mean(errors_mm) > max_mm else []


def compare_methods():
    stereo_faces, rows = fit_three_photos("neutral") + fit_three_photos("smiling"), {}
    print("| Method | Profile (mm) | Scan (mm) | Scan normals (rad) | Stereo depth (mm) | Stereo normals (rad) |")
    for name, options in METHODS.items():
        faces, profile_mm = fit_frontal_photos(name)
        pairs = zip(faces + fit_people(PEOPLE, expression="smiling", **options), stereo_faces, strict=True)
        stereo_errors = np.reshape([compute_stereo_errors(*pair) for pair in pairs], (2, -1, 2)).mean(axis=0).T
        rows[name] = profile_mm, *compute_scan_errors(**options), *stereo_errors
        print(f"| {name} |", *(f"{format_mean(errors, 4)} |" for errors in rows[name]), flush=True)
    changes = list(map(np.subtract, rows[DEFAULT_METHOD], rows["with the prior"]))
    print("| change by the dictionary stage |", *(f"{format_mean(change, 4)} |" for change in changes))
    if max(change.mean() for change in changes[3:]) >= 0:
        yield "the dictionary stage does not reduce both stereo errors"
    _, scan_mm, scan_rad, *_ = map(np.mean, rows[DEFAULT_METHOD])
    if scan_mm > 1.15 or scan_rad > 0.2:
        yield f"the scan errors are {scan_mm:.3f} mm and {scan_rad:.3f} rad; the maxima are 1.15 and 0.2"


def compare_photo_counts():
    errors_mm = fit_frontal_photos(DEFAULT_METHOD)[1]
    yield from report_errors("one photo", errors_mm, 1.05)
    rows = read_london_metadata(TrainingContext())
    groups = {person: (row["gender"], *row["ethnicity"].split("/")) for person, row in rows.items()}
    for group in sorted(set(chain(*groups.values()))):
        group_mm = errors_mm[[group in groups[person] for person in PEOPLE]]
        print(f"  {group} ({len(group_mm)}): {format_mean(group_mm, 2)}")
        if group_mm.mean() > 1.35:
            yield f"the group {group} has {group_mm.mean():.2f} mm; the maximum is 1.35"
    yield from report_errors("three photos", compute_profile_errors_mm(fit_three_photos("neutral"), PEOPLE), 0.75)
    errors_by_side = [
        compute_profile_errors_mm(fit_people(PEOPLE, (*THREE_VIEWS, f"{input_side}_profile")), PEOPLE, [scored_side])
        for input_side, scored_side in permutations(SIDES)
    ]
    yield from report_errors("with the opposite profile photo", np.mean(errors_by_side, axis=0), 0.55)


def simulate_outdoor_photo(person, rng):
    """Return the frontal photo with a face of 100 pixels, relit, on a landscape background, as a low-quality JPEG."""
    (data,) = read_photos(person)
    left, _, right, _ = reconstruct_photos([data], person).face.views[0].box
    scale = 100 / (right - left)
    photo = cv2.resize(cv2.imdecode(np.frombuffer(data, np.uint8), 1), None, None, scale, scale, cv2.INTER_AREA)
    is_wall = np.abs(photo - np.median(photo[:20, :20], axis=(0, 1))).max(axis=2) < 12
    is_background = cv2.floodFill(is_wall.astype(np.uint8), None, (0, 0), 2)[1] == 2
    sky = cv2.imread(str(rng.choice(sorted(SHARED.glob("data/envmaps/*.hdr")))), cv2.IMREAD_UNCHANGED)[32:96]
    start = rng.integers(192)
    scenery = 255 * cv2.resize(sky[:, start : start + 64] / (3 * np.median(sky)), photo.shape[1::-1]).clip(0, 1) ** 0.45
    angle, (rows, columns) = rng.uniform(0, 2 * np.pi), (np.mgrid[: len(photo), : len(photo)] - len(photo) / 2) / 50
    light = rng.uniform(0.6, 1.05) * (1 + 0.3 * np.tanh(rows * np.sin(angle) + columns * np.cos(angle)))
    relit = 255 * (photo / 255 * light[..., None] * rng.uniform(0.88, 1.12, 3)).clip(0, 1) ** rng.uniform(0.8, 1.25)
    image = np.where(is_background[..., None], scenery, relit).astype(np.uint8)
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 60])[1].tobytes()


def measure_outdoor_photos():
    rng = np.random.default_rng(7)
    faces = [reconstruct_photos([simulate_outdoor_photo(person, rng)], person).face for person in PEOPLE]
    errors_mm = compute_profile_errors_mm(faces, PEOPLE)
    report_errors("small, relit, recompressed and on a landscape background", errors_mm, np.inf)
    return report_errors("the increase in error", errors_mm - fit_frontal_photos(DEFAULT_METHOD)[1], 0.1)


def measure_repeatability():
    neutral, smiling = ([face.neutral for face in fit_people(PEOPLE, expression=name)] for name in EXPRESSIONS)
    yield from report_errors("neutral to smiling", list(map(compute_aligned_error_mm, neutral, smiling)), 1)
    print(f"between two people: {np.mean([compute_aligned_error_mm(*pair) for pair in pairwise(neutral)]):.2f} mm")
    photos = [(SHARED / f"data/photos/zoom/{cm}cm.jpg").read_bytes() for cm in (30, 45, 60)]
    meshes = [reconstruct_photos([photo]).face.neutral for photo in photos]
    max_mm = max(compute_aligned_error_mm(*pair) for pair in combinations(meshes, 2))
    print(f"between camera distances of 30 to 60 cm: at most {max_mm:.2f} mm")
    if max_mm > 1.5:
        yield f"the zoom photos' meshes differ by {max_mm:.2f} mm; the maximum is 1.5"


def measure_expression_invariance():
    """Fit video frames as separate photos, and compare each neutral mesh with the person's mean at rest."""
    errors_mm = {"at rest": [], "closed eyes": [], "open mouth": []}
    for path in sorted(SHARED.glob("data/videos/grid/*.mpg")):
        with av.open(path) as video:
            frames = [frame.to_ndarray(format="bgr24") for frame in video.decode(video=0)]
        faces = [reconstruct_photos([cv2.imencode(".png", frame)[1].tobytes()]).face for frame in frames]
        weights = dict(
            zip(BLENDSHAPE_NAMES, np.transpose([face.views[0].expression.blendshapes for face in faces]), strict=True)
        )
        blink, jaw = np.minimum(weights["eyeBlinkLeft"], weights["eyeBlinkRight"]), weights["jawOpen"]
        is_resting, meshes = (blink < 0.3) & (jaw <= np.median(jaw)), np.array([face.neutral for face in faces])
        for errors, mask in zip(
            errors_mm.values(), (is_resting, blink > 0.6, jaw > np.quantile(jaw, 0.9)), strict=True
        ):
            errors += [compute_aligned_error_mm(mesh, meshes[is_resting].mean(axis=0)) for mesh in meshes[mask]]
    for name, errors in errors_mm.items():
        print(f"{name} ({len(errors)} frames): {np.mean(errors):.2f} mm from the mean at rest")
        if np.mean(errors) > 0.6:
            yield f"the neutral mesh of frames with {name} differs by {np.mean(errors):.2f} mm; the maximum is 0.6"


def measure_person_check():
    def is_rejected(person, second_photo):
        try:
            reconstruct_photos([*read_photos(person), second_photo], person, detail=False)
        except InvalidRequestError:
            return True
        return False

    rng, mated, non_mated = np.random.default_rng(7), [], []
    for person in PEOPLE:
        photos = [*read_photos(person, THREE_VIEWS, "smiling"), simulate_outdoor_photo(person, rng)]
        mated += [is_rejected(person, photo) for photo in photos]
        same_fold = [other for other in PEOPLE if other != person and FOLD_BY_PERSON[other] == FOLD_BY_PERSON[person]]
        for other, view in zip(rng.choice(same_fold, 3, replace=False), THREE_VIEWS, strict=True):
            non_mated.append(is_rejected(person, *read_photos(other, [view])))
    print(f"rejected: {sum(non_mated)} of {len(non_mated)} non-mated pairs, {sum(mated)} of {len(mated)} mated pairs")


SECTIONS = {
    "photos": compare_photo_counts,
    "outdoors": measure_outdoor_photos,
    "steadiness": measure_repeatability,
    "expressions": measure_expression_invariance,
    "strangers": measure_person_check,
    "methods": compare_methods,
}

if __name__ == "__main__":
    run_sections(SECTIONS)
