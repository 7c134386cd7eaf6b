"""Reference measurements of the London people, which use neither the shape prior nor the detected pupils.

The widths come from the dataset's own annotations of the frontal photo. The profile and the nasal bridge come from a
fit to five photos, two of which show the profile. The dataset has no scale, so every pupil distance is `IPD_MM`.
"""

import csv

import numpy as np

from depth_service.fitting.expression.eyes import IRIS_DISTANCE_MM
from depth_service.measurement.evidence import unproject_points
from depth_service.measurement.landmarks import SIDES, LandmarkLocator, compute_distances_mm
from depth_service.morphable_model.fitted_face import FaceView
from depth_service.morphable_model.model import MorphableModel
from rilievo.arrays import Floats
from rilievo.schemas.measurements import MEASUREMENT_LANDMARKS
from training.context import TrainingContext
from training.london import fit_london_people, read_london_metadata

IPD_MM = 63.0
NAMES = list(MEASUREMENT_LANDMARKS)
ANSUR_COLUMNS = {
    "interpupillary_distance": "interpupillarybreadth_mm",
    "bizygomatic_breadth": "bizygomaticbreadth_mm",
    "menton_sellion_length": "mentonsellionlength_mm",
}
# The annotated points on the subject's left and right. The widest of several pairs is used.
_ANNOTATED_PAIRS = {
    "pupil": [(1, 0)],
    "endocanthion": [(23, 22)],
    "exocanthion": [(27, 18)],
    "alare": [(67, 62), (68, 63)],
    "cheilion": [(93, 87)],
    "zygion": [(112, 109), (187, 185)],
}


def read_annotations(context: TrainingContext) -> dict[str, Floats]:
    """Return each person's (189, 2) annotated points on the neutral frontal photo, in pixels."""
    with np.load(context.data_dir / "london" / "landmarks189.npz") as arrays:
        return dict(zip(map(str, arrays["ids"]), arrays["points"].astype(float), strict=True))


def read_ansur_means(context: TrainingContext) -> dict[str, dict[str, float]]:
    """Return the means in mm of ANSUR II, by sex and by measurement."""
    with (context.data_dir / "ansur" / "head_measurements.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {
        sex: {
            name: float(np.mean([float(row[column]) for row in rows if row["sex"] == sex]))
            for name, column in ANSUR_COLUMNS.items()
        }
        for sex in ("female", "male")
    }


def compute_references(context: TrainingContext, template: MorphableModel) -> dict[str, Floats]:
    """Return each person's (M,) measurements in mm."""
    locator, annotations, references = LandmarkLocator(template), read_annotations(context), {}
    for person in fit_london_people(context):
        vertices, frontal = template.compute_neutral(person.neutral.identity), person.neutral.views[0]
        view, positions = FaceView(vertices, frontal.pose, frontal.camera), locator.locate(vertices)
        for name, candidates in _ANNOTATED_PAIRS.items():
            keys = [f"{name}_{side}" for side in SIDES]
            fitted = np.array([positions[key] for key in keys])
            pairs = [unproject_points(view, annotations[person.name][list(pair)], fitted) for pair in candidates]
            positions |= dict(zip(keys, max(pairs, key=lambda pair: pair[0, 0] - pair[1, 0]), strict=True))
        distances_mm = compute_distances_mm(positions)
        # The eyes converge on the camera, which `ipd_mm` does not describe.
        vergence_factor = 1 + IRIS_DISTANCE_MM / frontal.pose.translation[2]
        distances_mm[:3] *= vergence_factor
        references[person.name] = distances_mm * IPD_MM / distances_mm[0]
    return _scale_to_callipers(context, references)


def _scale_to_callipers(context: TrainingContext, references: dict[str, Floats]) -> dict[str, Floats]:
    """Give the face's width the mean of ANSUR II. The annotated outline includes sideburns and uncompressed tissue."""
    means, metadata = read_ansur_means(context), read_london_metadata(context)
    by_person = [means[metadata[name]["gender"]] for name in references]
    expected_mm = IPD_MM * np.mean([row["bizygomatic_breadth"] / row["interpupillary_distance"] for row in by_person])
    factors, index = np.ones(len(NAMES)), NAMES.index("bizygomatic_breadth")
    factors[index] = expected_mm / np.mean([values[index] for values in references.values()])
    return {name: factors * values for name, values in references.items()}
