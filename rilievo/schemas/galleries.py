"""Options, request bodies and records of the signature service."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from rilievo.errors import SourceMismatchError
from rilievo.schemas.base import Options, PageOptions
from rilievo.schemas.names import Name

MAX_TRIANGLES = 2_000_000
MAX_SELECTION = 50_000
DEFAULT_TRIANGLES = 450
MIN_PASSPHRASE_LENGTH = 8
MIN_RATE = 1e-6
PASSPHRASE_HEADER = "X-Passphrase"
IDEMPOTENCY_HEADER = "Idempotency-Key"
EXTERNAL = "external"

Features = Literal["shape", "appearance"]
Matcher = Literal["plda", "ecoc"]
Role = Literal["identities", "background"]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Srr = Annotated[int, Field(ge=1, le=MAX_TRIANGLES)]
Rate = Annotated[float, Field(ge=MIN_RATE, le=0.5)]
Selection = Annotated[
    list[Annotated[int, Field(ge=0, lt=MAX_TRIANGLES)]], Field(min_length=1, max_length=MAX_SELECTION)
]

_SRR = "Sparsity reduction rate: use every n-th triangle; 1 uses all. By default about 450 triangles are used."
_RATE = "The maximum fraction of non-mated probes that are accepted: FPIR in `identify`, FMR in `verify`."
_SOURCE = "The fitter of the meshes: `image`, `video` or `scan` for Rilievo's fitters, otherwise `external`."
_MODEL = "The name of the face pack that fitted the meshes; null for an external fitter."
_MODEL_SHA256 = "The SHA-256 of the face pack that fitted the meshes."
_FEATURES = "What is compared: `shape` is the S3DS signature, and `appearance` an embedding of the face's pixels."
_PINNED_MODEL = "the face pack that fitted the meshes or, for `appearance`, of the embedding network."


def build_source_mismatch_error(gallery_source: str, capture_source: str) -> SourceMismatchError:
    """Return the error for a capture whose source differs from the one that its gallery pins."""
    return SourceMismatchError(
        f"The gallery has source '{gallery_source}', but the capture has source '{capture_source}'. Fitters have "
        "different errors, so a threshold is valid for only one. Use a separate gallery for each source."
    )


class SignatureOptions(Options):
    """Query options for computing signatures. Set at most one of `srr`, `selection` and `gallery`."""

    srr: Srr | None = Field(None, description=_SRR)
    selection: str | None = Field(
        None, pattern=r"^ *[0-9]{1,7}( *, *[0-9]{1,7})* *$", description="Triangle indices from 0, such as `4,17,230`."
    )
    gallery: Name | None = Field(None, description="The name of a gallery whose triangles to use.")
    format: Literal["json", "npy", "csv"] = Field("json", description="`npy` and `csv` have one row for each frame.")


class VerifyOptions(Options):
    """Query options of a verification (1:1)."""

    false_accept_rate: Rate | None = Field(None, description=f"{_RATE} Defaults to the gallery's setting.")


class IdentifyOptions(VerifyOptions):
    """Query options of an identification (1:N)."""

    top: int = Field(5, ge=1, le=100, description="The maximum number of candidates to return.")


class EnrolOptions(Options):
    """Query options of an enrolment."""

    check_person: bool = Field(
        True, description="Whether to reject a sample that is clearly not the person who is enrolled under that name."
    )


class PeopleOptions(PageOptions):
    """Query options of a list of people."""

    q: str | None = Field(None, max_length=200, description="List only the names that contain this text, in any case.")


class SequenceBody(BaseModel):
    """A mesh sequence as JSON."""

    vertices: list[list[tuple[float, float, float]]] = Field(
        description="Vertex positions (frames, V, 3), in any unit.", examples=[[[[0, 0, 0], [4, 0, 0], [0, 3, 0]]]]
    )
    triangles: list[tuple[int, int, int]] = Field(description="Vertex indices (F, 3), from 0.", examples=[[[0, 1, 2]]])


class Signatures(BaseModel):
    """The S3DS vector of each frame. Gallery routes accept it as the field `signature` or as a JSON body."""

    model_config = ConfigDict(allow_inf_nan=False)

    selection: Selection = Field(description="The indices of the measured triangles.", examples=[[0, 50, 100]])
    signatures: list[list[float]] = Field(
        description="Indicators (frames, triangles): the length of a triangle's first edge divided by its height.",
        examples=[[[1.0, 1.3333, 1.0607]]],
    )
    topology: str = Field(
        pattern=r"^[1-9][0-9]{0,6}-[0-9a-f]{32}$",
        description="Identifies the template: its triangle count, and a hash of its connectivity.",
        examples=["9050-5f0c1d7a9b3e4c62a8d1e07f6b2c9a34"],
    )
    source: str = Field(EXTERNAL, min_length=1, max_length=200, description=_SOURCE)
    model: str | None = Field(None, max_length=200, description=_MODEL)
    model_sha256: Sha256 | None = Field(None, description=_MODEL_SHA256)
    unfit: str | None = Field(None, max_length=200, description="Why galleries reject the capture, if they do.")
    conditions: list[Annotated[list[float], Field(min_length=4, max_length=4)]] | None = Field(
        None,
        description="For each frame of a photo or video: yaw and pitch in degrees, the face's size in pixels, and its "
        "sharpness. A gallery weights its samples by them.",
    )


class GallerySettings(Options):
    """An omitted field keeps its value, or its default in a new gallery. Set at most one of `srr` and `selection`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"matcher": "plda", "false_accept_rate": 0.01}]})

    features: Features | None = Field(
        None,
        description=f"{_FEATURES} It cannot change while the gallery has samples. The default is `appearance` if the "
        "first capture has pixels, the embedding weights are present, and none of `matcher`, `srr` and `selection` is "
        "set; otherwise it is `shape`.",
    )
    matcher: Matcher | None = Field(None, description="`plda` (the default), or `ecoc`, the S3DS paper's classifier.")
    srr: Srr | None = Field(None, description=_SRR)
    selection: Selection | None = Field(None, description="Triangle indices, as `rilievo train selection` writes them.")
    false_accept_rate: Rate | None = Field(None, description=f"{_RATE} Defaults to 0.01.")


class Calibration(BaseModel):
    """A gallery's identification threshold, and the data that it was estimated from."""

    state: Literal["calibrated", "uncalibrated"]
    people: int = Field(description="The number of the gallery's people that the threshold was estimated from.")
    prior: str | None = Field(description="The built-in signature pack that supplements the gallery's data, if any.")
    threshold: float | None = Field(description="The score that a match must exceed, at `false_accept_rate`.")
    expected_miss_rate: float | None = Field(
        description="Estimated FNIR at `threshold`: the fraction of searches for an enrolled identity that score too "
        "low against that identity. It excludes rejected captures, and searches in which another identity ranks first. "
        "It is measured on the gallery's people who have several samples. With fewer than 3 of those it is null or, "
        "under a built-in calibration, that pack's rate on other people's captures of mixed pose and quality."
    )
    detail: str | None = Field(description="What to enrol if the gallery is uncalibrated or has no FNIR estimate.")


class GallerySummary(BaseModel):
    """A gallery's settings, pinned properties and counts."""

    name: str
    features: Features | None = Field(description=f"{_FEATURES} Null until a setting or the first capture decides.")
    matcher: Matcher
    srr: int | None
    false_accept_rate: float
    topology: str | None = Field(description="The template. The first capture pins it, like `source` and `model`.")
    source: str | None = Field(description=f"{_SOURCE} An `appearance` gallery accepts both `image` and `video`.")
    model: str | None = Field(description=f"The name of {_PINNED_MODEL} Null for an external fitter.")
    model_sha256: str | None = Field(description=f"The SHA-256 of {_PINNED_MODEL}")
    identities: int
    background: int = Field(description="The size of the cohort: people who calibrate the gallery but never match.")
    samples: int
    created_at: datetime


class PinnedPacks(BaseModel):
    """The face packs that galleries pin. Exchanged only between the gateway and the signature service."""

    sha256: list[str]


class Gallery(GallerySummary):
    """A gallery with its triangle selection and calibration."""

    selection: list[int] | None = Field(description="The indices of the triangles in use; null until they are known.")
    calibration: Calibration


class Sample(BaseModel):
    """One enrolled capture of a person."""

    id: str
    frames: int
    created_at: datetime


class PersonSummary(BaseModel):
    """An identity or a background person."""

    name: str
    created_at: datetime


class Person(PersonSummary):
    """An identity or a background person, with their samples."""

    samples: list[Sample]


class Candidate(BaseModel):
    """An identity and its score against the probe."""

    identity: str = Field(examples=["ada"])
    score: float = Field(description="Similarity, in standard deviations of impostor scores.", examples=[9.4])
    votes: int = Field(
        description="Frames that rank this identity first; in `verify`, frames above the threshold.", examples=[12]
    )


class Enrolment(BaseModel):
    """The result of enrolling one capture."""

    id: str = Field(description="The sample's id.")
    frames: int
    matches: list[Candidate] = Field(
        description="Other identities that this capture matches, which may indicate one person under two names."
    )


class Decision(BaseModel):
    """The result of an identification or verification. `distractor` means that no identity matches."""

    decision: Literal["identity", "distractor", "uncalibrated"]
    identity: str | None = Field(description="Null unless the decision is `identity`.", examples=["ada"])
    frames: int = Field(examples=[12])
    threshold: float | None = Field(description="The score to exceed; null if none can be set yet.", examples=[3.1])
    false_accept_rate: float = Field(description=_RATE, examples=[0.01])
    candidates: list[Candidate] = Field(description="Sorted by descending score, whatever the decision.")
    detail: str | None = Field(None, description="What to enrol, if the gallery has too few people.")
