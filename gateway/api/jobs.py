"""Routes for asynchronous jobs: many photos, a long video, or bulk enrolment."""

import asyncio
from typing import Annotated

from fastapi import Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from gateway.api.guard import create_guarded_router, get_key, get_resources
from gateway.api.operations import BINARY, describe_files, describe_operation, describe_upload
from gateway.api.proxy import build_attachment_headers
from gateway.api.upload_limiter import MAX_UPLOAD_BYTES
from gateway.jobs.records import JobSpec, Submission
from gateway.upstream.erasure import read_erasure_marker
from rilievo.errors import ConflictError, InvalidRequestError, NotFoundError
from rilievo.io.files import MEDIA_TYPES
from rilievo.schemas.base import Page, PageOptions
from rilievo.schemas.jobs import EnrolmentResult, Job, JobOptions, JobSummary
from rilievo.schemas.measurements import MeasurementsResult
from rilievo.server.uploads import read_uploads

router = create_guarded_router("Jobs")

JobId = Annotated[str, Path(description="The `id` that `POST /v1/jobs` returned.")]

_INPUT = describe_files(
    "Zips or single files. For `enrol`, a capture is `NAME.jpg`, `NAME/FILE`, or a directory of frames `NAME/DIR/`."
)
_INPUT_BODY = describe_upload({"input": _INPUT})
_RESULT_FILES = ("application/zip", "model/gltf-binary", "text/csv", BINARY)
_GET_RESULT = describe_operation("faces", "enrol", files=_RESULT_FILES, raises=[NotFoundError, ConflictError])


@router.post("/v1/jobs", **describe_operation("faces", "enrol", body=_INPUT_BODY, raises=[NotFoundError], status=202))
async def submit_job(request: Request, response: Response, options: Annotated[JobOptions, Query()]) -> Job:
    """Stores the input and queues the job. After this response, the job survives any restart of the server."""
    resources, key = get_resources(request), get_key(request)
    handler = resources.jobs.handlers[options.kind]
    submitted_at = await asyncio.to_thread(resources.jobs.store.read_time)
    explicit_options = options.model_dump(mode="json", exclude_unset=True, exclude={"kind"})
    try:
        handler.options_type.model_validate(explicit_options)
    except ValidationError as error:
        first_error = error.errors()[0]
        reason = "it belongs to another kind" if first_error["type"] == "extra_forbidden" else first_error["msg"]
        parameter = first_error["loc"][0]
        raise InvalidRequestError(f"Query parameter '{parameter}' with kind={options.kind}: {reason}.") from error
    pack = None if options.kind == "enrol" else await resources.packs.find(options.model)  # a gallery pins its own
    spec = JobSpec(kind=options.kind, options=explicit_options, pack=pack)
    await handler.validate(key, spec)
    if options.kind == "enrol":
        spec = spec.model_copy(update={"erasure_marker": await read_erasure_marker(resources.signature)})
    uploads = await read_uploads(request, "input", MAX_UPLOAD_BYTES)
    if any(upload.field != "input" for upload in uploads):
        raise InvalidRequestError("Send the files in the multipart field `input`, or one zip as the whole body.")
    items = await asyncio.to_thread(handler.split, uploads, spec)
    job = await asyncio.to_thread(resources.jobs.submit, Submission(key.id, spec, items, submitted_at))
    response.headers["location"] = f"/v1/jobs/{job.id}"
    return job


@router.get("/v1/jobs", **describe_operation("faces", "enrol"))
async def list_jobs(request: Request, options: Annotated[PageOptions, Query()]) -> Page[JobSummary]:
    """Lists the key's jobs, newest first. An `admin` key lists the jobs of all keys."""
    return await asyncio.to_thread(get_resources(request).jobs.store.list_jobs, get_key(request), options)


@router.get("/v1/jobs/{job_id}", **describe_operation("faces", "enrol", raises=[NotFoundError]))
async def get_job(request: Request, job_id: JobId) -> Job:
    """Returns the job's progress, an error for each failed item, and a warning for each low-quality fit."""
    return await asyncio.to_thread(get_resources(request).jobs.store.get, get_key(request).id, job_id)


@router.delete("/v1/jobs/{job_id}", **describe_operation("faces", "enrol", raises=[NotFoundError], status=204))
async def delete_job(request: Request, job_id: JobId) -> None:
    """Cancels an unfinished job and keeps its partial results, or erases a job that has ended with its results.

    An `admin` key may delete the jobs of any key.
    """
    await get_resources(request).jobs.cancel_or_erase(get_key(request), job_id)


@router.get("/v1/jobs/{job_id}/result", response_model=EnrolmentResult | MeasurementsResult, **_GET_RESULT)
async def get_job_result(request: Request, job_id: JobId) -> Response:
    """Returns the result of a job that has ended.

    For `mesh` and `depth` it is a zip with one file per photo, for `sequence` a single file, for `measurements` a
    JSON list or a CSV table, and for `enrol` a JSON list of the enrolled samples.
    """
    job = await get_job(request, job_id)
    if job.expires_at is None:
        raise ConflictError(f"The job has processed {job.done} of {job.total} items. Retry later.", retry_after_s=1)
    manager = get_resources(request).jobs
    outputs = manager.store.iter_outputs(job.id)
    extension, chunks = await asyncio.to_thread(manager.handlers[job.kind].build_result, outputs)
    headers = build_attachment_headers(f"{job.kind}-{job.id}.{extension}") | {"cache-control": "no-store"}
    return StreamingResponse(chunks, headers=headers, media_type=MEDIA_TYPES.get(extension, BINARY))
