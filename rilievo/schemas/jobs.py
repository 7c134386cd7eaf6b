"""Options and records of jobs."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from rilievo.schemas.base import Options
from rilievo.schemas.faces import DepthFormat, MapOptions, MeshFormat, PhotoToMeshOptions
from rilievo.schemas.galleries import Enrolment, Role
from rilievo.schemas.measurements import ScanUnitOptions
from rilievo.schemas.names import Name
from rilievo.schemas.sequences import SequenceFormat, SequenceOptions

JobKind = Literal["mesh", "depth", "sequence", "measurements", "enrol"]
JobState = Literal["queued", "running", "done", "cancelled"]

_SKIP_DESCRIPTION = "For `enrol`: the number of directory levels above the people's directories in the zip."


class BulkEnrolOptions(Options):
    """The options of an `enrol` job."""

    gallery: Name
    role: Role = "identities"
    skip_folders: int | None = None
    scans: bool = False
    check_person: bool = True
    face: int | None = None
    model: Name | None = None


class JobOptions(PhotoToMeshOptions, MapOptions, SequenceOptions, ScanUnitOptions):
    """The options of all job kinds. Each kind rejects the options of the other kinds."""

    kind: JobKind = Field(description="Each kind but `enrol` takes the options of its route, such as `/v1/mesh`.")
    format: Literal[MeshFormat, DepthFormat, SequenceFormat, "json"] | None = None  # type: ignore[assignment]
    gallery: Name | None = Field(None, description="For `enrol`: the name of an existing gallery.")
    role: Role = Field("identities", description="For `enrol`: the role in which people are enrolled.")
    skip_folders: int | None = Field(None, ge=0, le=20, description=_SKIP_DESCRIPTION)
    scans: bool = Field(False, description="For `enrol`: whether the meshes are raw scans that need fitting.")


class ItemError(BaseModel):
    item: str = Field(description="The item's path in the upload.")
    code: str = Field(description="The error code, as in an error response.")
    detail: str


class ItemWarning(BaseModel):
    item: str = Field(description="The item's path in the upload.")
    detail: str = Field(description="The quality warnings about the item's result.")
    warning_codes: list[str] = Field([], description="A stable code for each warning in `detail`, in order.")


class JobSummary(BaseModel):
    id: str
    key_id: str = Field(description="The id of the submitting API key, as in `rilievo keys list`, or `root`.")
    kind: JobKind
    state: JobState = Field(description="It is `done` once every item has a result or an error.")
    done: int = Field(description="The number of processed items, or of frames once a `sequence` job runs.")
    total: int
    created_at: datetime
    expires_at: datetime | None = Field(description="When the job and its result are deleted; null until it ends.")


class Job(JobSummary):
    errors: list[ItemError]
    warnings: list[ItemWarning]


class EnrolledItem(Enrolment):
    item: str = Field(description="The item's path in the upload.")
    name: str


class EnrolmentResult(BaseModel):
    items: list[EnrolledItem]
