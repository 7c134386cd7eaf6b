"""Turns evidence into corrected landmarks and errors. `python -m training.measurements` writes the coefficients."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from depth_service.measurement.evidence import Evidence
from depth_service.measurement.landmarks import LandmarkPositions
from rilievo.arrays import Floats
from rilievo.schemas.measurements import MEASUREMENT_LANDMARKS

CALIBRATION_PATH = Path(__file__).with_name("calibration.json")


class Calibration(BaseModel):
    """Linear models of the landmarks' corrections and of the measurements' variances."""

    shift_weights: Mapping[str, list[float]]  # by pair: mm outward for each of `Evidence.shift_features`
    variance_weights: Mapping[str, Mapping[str, float]]  # by measurement: mm² for each of `Evidence.variance_terms`

    def correct_landmarks(self, evidence: Evidence) -> LandmarkPositions:
        """Return the landmarks, with the widths that the image shows: a fitted mesh tends toward the mean face."""
        positions = dict(evidence.positions)

        def widen_pair(name: str, offset_mm: Floats) -> None:
            positions[f"{name}_left"] = positions[f"{name}_left"] + offset_mm
            positions[f"{name}_right"] = positions[f"{name}_right"] - offset_mm

        for name, features in evidence.shift_features.items():
            widen_pair(name, np.array([features @ self.shift_weights[name], 0, 0]))
        if evidence.ipd_mm:
            axis = positions["pupil_left"] - positions["pupil_right"]
            widen_pair("pupil", axis * (evidence.ipd_mm / np.linalg.norm(axis) - 1) / 2)
        return positions

    def predict_errors_mm(self, evidence: Evidence, distances_mm: Floats) -> Floats:
        """Return the (M,) standard deviations of the (M,) `distances_mm`, including that of the scale."""
        variances = (evidence.relative_scale_error * distances_mm) ** 2
        for term, values in evidence.variance_terms.items():
            variances += values * np.array([self.variance_weights[name][term] for name in MEASUREMENT_LANDMARKS])
        return np.asarray(np.sqrt(variances))
