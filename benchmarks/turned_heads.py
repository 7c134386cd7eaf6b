"""The texture from one photo against another photo of the person, and the effect of fitting the occluding contour.

python -m benchmarks.turned_heads [texture] [contour]

Each London person is fitted by the pack trained without their fold, as in `benchmarks.shape_error`.
"""

from collections import defaultdict
from functools import cache
from itertools import chain

import cv2
import numpy as np
import trimesh

from benchmarks import shape_error
from benchmarks.harness import import_judge, run_sections
from benchmarks.shape_error import FOLD_BY_PERSON, LONDON, PEOPLE, SIDES, format_mean
from rilievo.errors import BadFitError, NoFaceError
from rilievo.io.meshes.export import decode_texture
from rilievo.schemas.faces import FitOptions
from testkit.backdrops import BACKDROPS, disable_contour_fit, measure_silhouette_error_mm, replace_backdrop
from testkit.engines import get_shared_engine
from testkit.requirements import SHARED

scan_error, texture_error = map(import_judge, ("scan_error", "texture_error"))

MAX_TEXTURE_ERRORS = {"turned_to_frontal": 0.75, "frontal_to_turned": 0.78, "same_photo": 0.35}


@cache
def build_pipeline(fold, *, has_contour=True):
    """Return a pipeline on the pack of `fold`, or on the built-in pack if `fold` is None."""
    pipeline = get_shared_engine().default
    if fold is not None:
        pipeline = pipeline.from_pack(pipeline.sessions, shape_error.load_fold_pack(fold))
    return pipeline if has_contour else disable_contour_fit(pipeline)


def fit_textured_photo(person, name):
    """Return what the judge reads from the API for one photo."""
    path = LONDON / person / f"{name}.jpg"
    face = build_pipeline(FOLD_BY_PERSON[person]).reconstruct([path.read_bytes()], FitOptions(), texture=True).face
    view = face.views[0]
    camera = dict(zip(("fx", "cx", "cy"), (view.camera.focal_px, *view.camera.centre), strict=True))
    mesh = trimesh.Trimesh(view.pose.to_camera(view.vertices), face.triangles, process=False)
    texture = view.texture or face.texture
    pixels = cv2.imread(str(path))[..., ::-1]
    return texture_error.FittedPhoto(pixels, camera, mesh, texture.uv, decode_texture(texture))


def measure_textures():
    names = sorted(set(chain.from_iterable(chain(*texture_error.CASES.values()))))
    cases, errors = texture_error.CASES | {"same_photo": [(name, name) for name in names]}, defaultdict(list)
    for person in PEOPLE:
        fits = {name: fit_textured_photo(person, name) for name in names}
        for case, pairs in cases.items():
            values = [texture_error.compute_texture_error(fits[source], fits[target]) for source, target in pairs]
            errors[case].append(np.mean(values))
    for case, values in errors.items():
        print(f"{case}: {format_mean(values)} (not used for tuning: {format_mean(values[1::2])})", flush=True)
        if np.mean(values) > MAX_TEXTURE_ERRORS[case]:
            yield f"the texture error {case} is {np.mean(values):.3f}; the maximum is {MAX_TEXTURE_ERRORS[case]}"


def fit_both_ways(photo, person=None):
    """Return the faces of `photo` without and with the contour fit."""
    pipelines = (build_pipeline(FOLD_BY_PERSON.get(person), has_contour=flag) for flag in (False, True))
    return [pipeline.reconstruct([photo], FitOptions(), texture=False).face for pipeline in pipelines]


def measure_contour_fit():
    errors_mm = defaultdict(list)
    for index, person in enumerate(PEOPLE):
        (original,) = shape_error.read_photos(person, [f"{SIDES[index // 2 % 2]}_3quarter"])
        faces = fit_both_ways(original, person)
        errors_mm["profile"].append(shape_error.compute_profile_errors_mm(faces, [person] * 2))
        for backdrop in BACKDROPS:
            try:
                faces = fit_both_ways(replace_backdrop(original, backdrop, seed=index), person)
            except (NoFaceError, BadFitError):
                continue
            errors_mm[f"silhouette, {backdrop}"].append([measure_silhouette_error_mm(face, original) for face in faces])
    for path in sorted(SHARED.glob("judges/pairs/*/*.jpg")):
        if path.stem != "front":
            meshes = map(shape_error.build_camera_mesh, fit_both_ways(path.read_bytes()))
            errors_mm["scan"].append([scan_error.scan_error(mesh, path.with_name("face.npz"))[0] for mesh in meshes])
    print("| Error (mm) | Photos | Without the contour | With | Change | Largest increase |")
    for name, pairs in errors_mm.items():
        before, after = np.array(pairs)[np.isfinite(pairs).all(axis=1)].T
        cells = *(format_mean(values, 2) for values in (before, after, after - before)), f"{max(after - before):.1f}"
        print(f"| {name} | {len(before)} | {' | '.join(cells)} |")
        if np.mean(after - before) > 0.03:
            yield f"the contour fit raises the error '{name}' by {np.mean(after - before):.2f} mm; the maximum is 0.03"


if __name__ == "__main__":
    run_sections({"texture": measure_textures, "contour": measure_contour_fit})
