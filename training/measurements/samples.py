"""Fits London's photos with packs that never saw the person, and simulated scans, and pairs them with references."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import cv2
import numpy as np

from depth_service.api.records import build_fit_record
from depth_service.fitting.scans.fitter import ScanFit
from depth_service.measurement.evidence import Evidence, collect_photo_evidence, collect_scan_evidence
from depth_service.measurement.landmarks import LandmarkLocator, compute_distances_mm
from depth_service.morphable_model.face_pack import FacePack
from depth_service.morphable_model.fitted_face import FittedFace
from depth_service.pipelines.photos import PhotoPipeline
from depth_service.pipelines.scans import ScanPipeline
from rilievo.arrays import Floats
from rilievo.errors import BadFitError, NoFaceError
from rilievo.io.meshes.mesh import Mesh
from rilievo.io.packs import DEFAULT_FACE_PACK, load_builtin_pack, read_pack
from rilievo.schemas.faces import FitOptions, FitRecord
from training.context import TrainingContext
from training.london import DIRECTIONS, FOLD_COUNT, assign_folds, get_photo_path
from training.measurements.references import IPD_MM, compute_references, read_annotations
from training.source_scans import ScanDefects, build_kit_head, simulate_scan

_OPTIONS = FitOptions(ipd_mm=IPD_MM, check_person=False)
_SCAN_COUNT = 60
# Annotated points that outline a painted mask, and sunglasses.
_MASK_POLYGON, _SUNGLASSES_POLYGON = [110, 53, 59, 113, 132, 129, 126], [71, 76, 77, 82, 49, 44]

Fits = dict[str, tuple[FittedFace, FitRecord]]


@dataclass(frozen=True)
class Sample:
    """One fit, and the measurements that it should give."""

    person: str
    fold: int
    condition: str
    evidence: Evidence
    reference_mm: Floats  # (M,)


def fit_london_photos(context: TrainingContext) -> dict[str, Fits]:
    """Return each person's fits by condition. They are cached by the hash of the fold's pack."""
    folds, fits = assign_folds(context), dict[str, Fits]()
    for fold in range(FOLD_COUNT):
        pack = FacePack.from_pack(read_pack(context.get_fold_pack_path(fold).read_bytes()))
        people = [name for name in folds if folds[name] == fold]
        fits |= context.run_step(f"measurements/{pack.sha256[:16]}", partial(_fit_people, context, pack, people))
    return fits


def collect_photo_samples(context: TrainingContext) -> list[Sample]:
    """Return a sample for each London person under each condition that gives a fit."""
    template, folds = FacePack.from_pack(load_builtin_pack(DEFAULT_FACE_PACK)).template, assign_folds(context)
    locator, references, samples = LandmarkLocator(template), compute_references(context, template), []
    for person, fits in fit_london_photos(context).items():
        # The true scale, but not the pupils' positions, isolates the error of the mesh's own pupils.
        face, record = fits["frontal"]
        for condition, fit in (fits | {"mesh pupils": (face, record.model_copy(update={"ipd_mm": None}))}).items():
            evidence = collect_photo_evidence(locator, *fit)
            samples.append(Sample(person, folds[person], condition, evidence, references[person]))
    return samples


def collect_scan_samples(context: TrainingContext) -> list[Sample]:
    """Return samples of ICT-FaceKit heads with noise, holes and hair. Some have an expression, or are cropped."""
    pack = FacePack.from_pack(load_builtin_pack(DEFAULT_FACE_PACK))
    locator, samples = LandmarkLocator(pack.template), []
    for index, (fit, expected) in enumerate(context.run_step("measurements/scans", partial(_fit_scans, context, pack))):
        neutral = fit.transform.scale * (fit.vertices - pack.template.compute_expression_offsets(fit.expression))
        evidence = collect_scan_evidence(locator, [fit], neutral, [], 0)
        reference_mm = compute_distances_mm(locator.locate(expected))
        samples.append(Sample(str(index), index % FOLD_COUNT, "simulated scan", evidence, reference_mm))
    return samples


def _fit_people(context: TrainingContext, pack: FacePack, people: list[str], _: np.random.Generator) -> dict[str, Fits]:
    pipeline, annotations = PhotoPipeline.from_pack(context.sessions, pack), read_annotations(context)
    # The weakest pack that a user may upload.
    basic_pack = replace(pack, prior_weights=None, expression_model=None, contour_noise_mm=None)
    basic_pipeline = PhotoPipeline.from_pack(context.sessions, basic_pack)
    fits: dict[str, Fits] = {}
    for person in people:
        conditions = _build_conditions(context, person, annotations[person])
        requests = {name: (pipeline, photos, _OPTIONS) for name, photos in conditions.items()}
        requests["detail=false"] = pipeline, conditions["frontal"], _OPTIONS.model_copy(update={"detail": False})
        requests["basic pack"] = basic_pipeline, conditions["frontal"], _OPTIONS
        for name, (selected, photos, options) in requests.items():
            try:
                result = selected.reconstruct(photos, options, texture=False)
            except (NoFaceError, BadFitError):
                continue
            fits.setdefault(person, {})[name] = result.face, build_fit_record(selected.pack, result, options)
    return fits


def _build_conditions(context: TrainingContext, person: str, points_px: Floats) -> dict[str, list[bytes]]:
    """Return the photos of each condition. `points_px` are the (189, 2) annotations of the neutral frontal one."""
    frontal, left, right = (get_photo_path(context, person, "neutral", view).read_bytes() for view in DIRECTIONS[:3])
    pixels = cv2.imread(get_photo_path(context, person, "neutral", "front"))
    assert pixels is not None
    edits = {
        "55 px": cv2.resize(pixels, None, fx=1 / 8, fy=1 / 8, interpolation=cv2.INTER_AREA),
        "35 px": cv2.resize(pixels, None, fx=1 / 13, fy=1 / 13, interpolation=cv2.INTER_AREA),
        "mask": cv2.fillPoly(pixels.copy(), [points_px[_MASK_POLYGON].astype(np.int32)], (230, 200, 160)),
        "sunglasses": cv2.fillPoly(pixels.copy(), [points_px[_SUNGLASSES_POLYGON].astype(np.int32)], (20, 15, 15)),
    }
    return {
        "frontal": [frontal],
        "smiling": [get_photo_path(context, person, "smiling", "front").read_bytes()],
        "turned left": [left],
        "turned right": [right],
        "three photos": [frontal, left, right],
        **{name: [cv2.imencode(".jpg", image)[1].tobytes()] for name, image in edits.items()},
    }


def _fit_scans(context: TrainingContext, pack: FacePack, rng: np.random.Generator) -> list[tuple[ScanFit, Floats]]:
    """Return the fit of each simulated scan, with the true (V, 3) neutral face in mm."""
    pipeline, fits = ScanPipeline(pack), []
    for index in range(_SCAN_COUNT):
        identity, expression = rng.standard_normal(len(context.kit.identity)), context.kit.sample_expression(rng)
        head, _ = build_kit_head(context, identity, expression * (index % 2))
        scan = simulate_scan(head, replace(ScanDefects.sample(rng), has_shoulders=False), rng)
        if index % 3 == 0:  # without the chin and the sides
            is_retained = (scan.vertices[:, 1] > rng.uniform(-70, -45)) & (scan.vertices[:, 2] > rng.uniform(-80, -55))
            triangles = (np.cumsum(is_retained) - 1)[scan.triangles[is_retained[scan.triangles].all(axis=1)]]
            scan = Mesh(scan.vertices[is_retained], triangles.astype(np.int32))
        with suppress(BadFitError):
            fits.append((pipeline.fit_scan(scan), build_kit_head(context, identity, 0 * expression)[1]))
    return fits
