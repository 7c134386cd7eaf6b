"""The values that pass between the routes, the stores and the handlers of jobs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from gateway.jobs.items import JobItem
from rilievo.schemas.jobs import ItemError, JobKind
from rilievo.schemas.models import ModelRecord

Outcome = JobItem | ItemError


class JobSpec(BaseModel, frozen=True):
    """The operation to apply to each item. The pack is pinned by hash, so that one job never uses two packs."""

    kind: JobKind
    options: dict[str, Any]
    pack: ModelRecord | None
    erasure_marker: int = 0  # for `enrol`: see `read_erasure_marker`


@dataclass(frozen=True)
class Task:
    """One decompressed input item, ready to be processed."""

    job_id: str
    position: int
    spec: JobSpec
    item: JobItem
    key_id: str


@dataclass(frozen=True)
class Submission:
    """A job that is not yet stored."""

    key_id: str
    spec: JobSpec
    items: Sequence[JobItem]
    submitted_at: float  # when the upload began, from `JobStore.read_time`
