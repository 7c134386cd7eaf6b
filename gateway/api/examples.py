"""Example JSON responses for the OpenAPI document."""

from datetime import UTC, datetime
from typing import Any

from pydantic import BaseModel

from rilievo.schemas import faces, galleries, health, jobs, measurements, models
from rilievo.schemas.base import Page

_TIMESTAMP = datetime(2030, 1, 31, 12, tzinfo=UTC)
_ID = "6f1d0c2ab9e84f53a7c41d09be25f6a8"
_TOPOLOGY = "9050-5f0c1d7a9b3e4c62a8d1e07f6b2c9a34"
_ROTATION = [[1, 0, 0], [0, -1, 0], [0, 0, -1]]
_VIEW = {
    "box": [212, 148, 431, 420],
    "confidence": 0.99,
    "landmarks": [[321.4, 339.8], [321.9, 305.2]],
    "pose": {"yaw": 0, "pitch": 0, "roll": 0, "rotation": _ROTATION, "translation": [1, -18, 600]},
    "camera": {"fx": 900, "fy": 900, "cx": 319.5, "cy": 319.5, "width": 640, "height": 640, "source": "exif"},
}
_GALLERY = {
    "name": "staff",
    "features": "shape",
    "matcher": "plda",
    "srr": None,
    "false_accept_rate": 0.01,
    "topology": _TOPOLOGY,
    "source": "external",
    "model": None,
    "model_sha256": None,
    "identities": 120,
    "background": 30,
    "samples": 410,
    "created_at": _TIMESTAMP,
}
_CALIBRATION = {"state": "calibrated", "people": 150, "prior": None, "threshold": 3.1, "expected_miss_rate": 0.02}
_PERSON = {"name": "ada", "created_at": _TIMESTAMP}
_ENROLMENT = {"id": _ID, "frames": 12, "matches": []}
_MODEL = {"name": "mine", "kind": "face", "description": "", "sha256": _ID * 2, "size_bytes": 4_200_000}
_MODEL["builtin"] = False
_WARNING = "The image: the face is 48 pixels across, below 64."
_JOB = {
    "id": _ID,
    "key_id": "3f9a1c0b7d42",
    "kind": "mesh",
    "state": "running",
    "done": 40,
    "total": 120,
    "created_at": _TIMESTAMP,
    "expires_at": None,
}
_COMPONENTS = {"depth": "up", "signature": "up", "database": "up", "cache": "down"}

_VALUES: dict[type[BaseModel], dict[str, Any]] = {
    faces.FaceRecord: {
        "id": _ID,
        "method": "guided",
        "model": "face-1",
        "faces_found": 1,
        "scale": {"source": "prior", "relative_error": 0.05},
        "views": [_VIEW],
        "warnings": [],
        "expires_at": _TIMESTAMP,
    },
    measurements.Measurements: {
        "scale": {"source": "ipd", "relative_error": 0.01},
        "measurements": {"nose_width": {"value_mm": 35.2, "error_mm": 1.8, "landmarks": ["alare_left", "alare_right"]}},
        "landmarks": {"alare_left": [17.6, -3.0, -21.4], "alare_right": [-17.6, -3.0, -21.4]},
        "faces_found": 1,
        "warnings": [],
        "warning_codes": [],
    },
    galleries.Signatures: {"selection": [0, 50, 100], "signatures": [[1.0, 1.3333, 1.0607]], "topology": _TOPOLOGY},
    galleries.Gallery: _GALLERY | {"selection": [0, 20, 40], "calibration": _CALIBRATION | {"detail": None}},
    galleries.Person: _PERSON | {"samples": [{"id": _ID, "frames": 12, "created_at": _TIMESTAMP}]},
    galleries.Enrolment: _ENROLMENT,
    galleries.Decision: {
        "decision": "identity",
        "identity": "ada",
        "frames": 12,
        "threshold": 3.1,
        "false_accept_rate": 0.01,
        "candidates": [{"identity": "ada", "score": 9.4, "votes": 12}],
    },
    Page[galleries.GallerySummary]: {"items": [_GALLERY], "next": None},
    Page[galleries.PersonSummary]: {"items": [_PERSON], "next": None},
    Page[models.ModelRecord]: {"items": [_MODEL], "next": None},
    models.ModelRecord: _MODEL,
    Page[jobs.JobSummary]: {"items": [_JOB], "next": None},
    jobs.Job: {
        **_JOB,
        "errors": [{"item": "party/cake.jpg", "code": "no_face", "detail": "No face was found in the photo."}],
        "warnings": [{"item": "party/crowd.jpg", "detail": _WARNING, "warning_codes": ["small_face"]}],
    },
    jobs.EnrolmentResult: {"items": [{"item": "ada/monday.npz", "name": "ada"} | _ENROLMENT]},
    health.Health: {},
    health.Readiness: {"status": "degraded", "parts": _COMPONENTS},
}


def build_examples() -> dict[str, Any]:
    """Return an example for each response model, by model name. Each example is validated against its model."""
    return {model.__name__: model.model_validate(value).model_dump(mode="json") for model, value in _VALUES.items()}
