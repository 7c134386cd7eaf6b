"""python -m training.source_packs [SOURCE ...]: rebuilds the signature packs for photos, videos and scans.

Its outputs are calibrated for the default face pack, and have its version number.
"""

import csv
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from depth_service.morphable_model.face_pack import FacePack
from depth_service.morphable_model.model import MorphableModel
from rilievo.arrays import Floats, Ints
from rilievo.io.packs import BUILTIN_DIR, DEFAULT_FACE_PACK, SUFFIX, Pack, load_builtin_pack, read_pack, write_pack
from rilievo.schemas.galleries import DEFAULT_TRIANGLES
from signature_service.matching.cohort import CohortPrior
from signature_service.matching.selection import select_best_triangles
from signature_service.priors import PACK_PREFIX
from signature_service.topology import Topology
from training.context import TrainingContext
from training.london import FOLD_COUNT, Person, fit_london_people
from training.signature_cohort import CohortSettings, Split, train_cohort_prior, write_cohort_pack
from training.signature_metrics import learn_signature_metric
from training.signature_pack import build_signature_pack
from training.source_images import ImageGenerator, LabelledCapture
from training.source_people import build_person, build_person_with_sessions, read_london_groups
from training.source_photos import PhotoFitter
from training.source_scans import ScanCaptureGenerator

_SOURCES, _SCANNED_PEOPLE = ("image", "video", "scan"), 100
_FIRST_SCAN_PACK = f"{PACK_PREFIX}scan-1"


class ShapeTrainer:
    """Trains the priors of photos and videos for one face pack.

    Each pack's displacement network responds to a face in its own way, so a metric is learned from the fits of the pack
    that it is used with. That pack has memorised the London people, so the calibration repeats this for each fold
    pack, and compares only the people on whom neither that pack nor its metric was trained.
    """

    def __init__(self, context: TrainingContext, face_pack: Pack) -> None:
        self._people, self._groups = fit_london_people(context), read_london_groups(context)
        images, paths = ImageGenerator(context), map(context.get_fold_pack_path, range(FOLD_COUNT))
        packs = {None: face_pack} | {fold: read_pack(path.read_bytes()) for fold, path in enumerate(paths)}
        self._fitters = {fold: PhotoFitter(context, pack, images) for fold, pack in packs.items()}

    @cached_property
    def selection(self) -> Ints:
        """The triangle indices (N,). They are selected on synthetic people, so that all real ones can be held out."""
        people = self._fitters[None].fit_synthetic_people()
        return select_best_triangles([[row.vectors for row in captures] for captures in people], DEFAULT_TRIANGLES)

    def load_london_captures(self, person: Person, fold: int | None) -> list[LabelledCapture]:
        """Return the captures of `person` by the pack without `fold`, or by the face pack itself for None."""
        return self._select_triangles(self._fitters[fold].fit_london_person(person))

    def train_prior(self, source: str, fold: int | None = None) -> CohortPrior:
        """Train the prior of the face pack, or for an evaluation that of the pack without `fold`, and without it."""
        people = [person for person in self._people if person.fold != fold]
        splits = (self._build_split(people, source, other) for other in range(FOLD_COUNT) if other != fold)
        final = self._build_split(people, source, fold)
        return train_cohort_prior(final.training, final.settings, format_pack_name(source), splits)

    def _build_split(self, people: Sequence[Person], source: str, fold: int | None) -> Split:
        """Return the fits of `people` by the pack without `fold`. A video may have one key frame or several."""
        fitter, training, held_out, rendered = self._fitters[fold], [], [], []
        for person in people:
            captures, group = self.load_london_captures(person, fold), self._groups[person.name]
            photos = [capture for capture in captures if capture.condition.kind != "rendered"]
            if person.fold == fold:
                key_frames = self._select_triangles(fitter.fit_key_frames(person)) if source == "video" else []
                held_out.append(build_person_with_sessions(photos + key_frames, group))
            else:
                training.append(build_person_with_sessions(photos, group))
                rendered.append(build_person([capture for capture in captures if capture.condition.kind == "rendered"]))
        synthetic = [build_person(self._select_triangles(person)) for person in fitter.fit_synthetic_people()]
        settings = CohortSettings(
            partial(learn_signature_metric, rendered=[rendered, synthetic]),
            local_dimension=30,
            extra_comparisons=30,
            mismatch_fnmr=0.01,
            covariance_shrinkage=0.7,
            # A gallery's people must be denser than this to lower a score. No real video is in the calibration.
            radius_quantile=0.25 if source == "video" else 0.05,
            safety_factor=2,
        )
        return Split(training, held_out, settings)

    def _select_triangles(self, captures: Sequence[LabelledCapture]) -> list[LabelledCapture]:
        return [replace(capture, vectors=capture.vectors[:, self.selection]) for capture in captures]


def format_pack_name(source: str) -> str:
    """Return `signature-SOURCE-N` for the default face pack `face-N`, so that earlier calibrations are kept."""
    return f"{PACK_PREFIX}{source}-{DEFAULT_FACE_PACK.removeprefix('face-')}"


def fit_scanned_people(context: TrainingContext) -> list[list[Floats]]:
    """Return the (1, F) captures of each simulated person who has at least three, as a cached step."""
    generator = ScanCaptureGenerator(context, FacePack.from_pack(load_builtin_pack(DEFAULT_FACE_PACK)))

    def fit_people(rng: np.random.Generator) -> list[list[Floats]]:
        people = [generator.generate_from_valid_head(path, rng) for path in _list_distinct_heads(context)]
        return people + [generator.generate_synthetic(rng) for _ in range(_SCANNED_PEOPLE)]

    return [person for person in context.run_step("captures/scans", fit_people) if len(person) > 2]


def _list_distinct_heads(context: TrainingContext) -> list[Path]:
    """Return the first VALID head of each group and sex. The heads within one such set are nearly one person."""
    paths: dict[tuple[str, str], Path] = {}
    with (context.data_dir / "heads-valid" / "heads.csv").open() as table:
        for row in csv.DictReader(table):
            paths.setdefault((row["group"], row["sex"]), context.data_dir / "heads-valid" / f"{row['name']}.glb")
    return list(paths.values())


def build_scan_pack(context: TrainingContext, face_pack: Pack, topology: Topology) -> bytes:
    """Return the pack file for scans. Their fit uses only the template, so an earlier pack for it is reused."""
    name, template = format_pack_name("scan"), FacePack.from_pack(face_pack).template
    earlier_template = FacePack.from_pack(load_builtin_pack("face-1")).template
    if name != _FIRST_SCAN_PACK and _is_same_surface(template, earlier_template):
        earlier = load_builtin_pack(_FIRST_SCAN_PACK)
        parameters = earlier.manifest.parameters | {"model_sha256": face_pack.sha256}
        return write_pack(earlier.manifest.model_copy(update={"name": name, "parameters": parameters}), earlier.arrays)
    description, people = (
        "Triangles, a PLDA prior and a calibration for captures of source 'scan'.",
        fit_scanned_people(context),
    )
    return build_signature_pack(name, description, topology, "scan", people, model_sha256=face_pack.sha256)


def _is_same_surface(first: MorphableModel, second: MorphableModel) -> bool:
    pairs = (
        (first.triangles, second.triangles),
        (first.surface.mean, second.surface.mean),
        (first.surface.basis, second.surface.basis),
    )
    return all(np.array_equal(*pair) for pair in pairs)


def main() -> None:
    """Build the packs of the sources on the command line, or all, and write them to `models/`."""
    context, face_pack = TrainingContext(), load_builtin_pack(DEFAULT_FACE_PACK)
    template, trainer = FacePack.from_pack(face_pack).template, ShapeTrainer(context, face_pack)
    topology = Topology.from_mesh(template.surface.mean[None], template.triangles)
    for source in sys.argv[1:] or _SOURCES:
        if source == "scan":
            pack = build_scan_pack(context, face_pack, topology)
        else:
            prior = trainer.train_prior(source)
            description = (
                f"Triangles, a metric, a synthetic cohort and a calibration for captures of source '{source}'."
            )
            parameters = {"topology": topology.name, "source": source, "model_sha256": face_pack.sha256}
            pack = write_cohort_pack(prior, description, parameters, {"selection": trainer.selection.astype(np.int32)})
        (BUILTIN_DIR / f"{format_pack_name(source)}{SUFFIX}").write_bytes(pack)


if __name__ == "__main__":
    main()
