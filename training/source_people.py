"""Converts labelled captures to the people that a signature pack is trained on."""

import csv
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rilievo.arrays import Floats
from signature_service.matching.conditions import append_conditions
from training.context import TrainingContext
from training.signature_metrics import TrainingPerson
from training.source_images import LabelledCapture


def read_london_groups(context: TrainingContext) -> dict[str, tuple[str, str]]:
    """Return each London subject's sex and first ethnicity, by name."""
    with (context.data_dir / "london" / "people.csv").open() as table:
        return {row["id"]: (row["gender"], row["ethnicity"].split("/")[0]) for row in csv.DictReader(table)}


def build_vectors(capture: LabelledCapture) -> Floats:
    """Return the features of `capture` with its conditions, (1, N + 4), as a gallery scores them."""
    measured = capture.measurements
    return append_conditions(capture.vectors, np.array([[*measured.pose[:2], measured.size_px, measured.sharpness]]))


def build_person(captures: Sequence[LabelledCapture], group: tuple[str, str] = ("", "")) -> TrainingPerson:
    """Return the person of `captures`, whose `group` is their sex and ethnicity. All are taken as one session."""
    vectors = np.concatenate([build_vectors(capture) for capture in captures])
    return TrainingPerson(vectors, {"all": vectors}, *group)


def build_person_with_sessions(captures: Sequence[LabelledCapture], group: tuple[str, str]) -> TrainingPerson:
    """Like `build_person`, with a session for each kind of capture whose conditions are the same for everybody."""
    person = build_person(captures, group)
    indices = defaultdict(list)
    for index, condition in enumerate(capture.condition for capture in captures):
        if condition.kind != "augmented" and not condition.has_expression:
            indices[f"{condition.kind}-{condition.session}"].append(index)
    return replace(person, sessions={name: person.vectors[rows] for name, rows in indices.items()})
