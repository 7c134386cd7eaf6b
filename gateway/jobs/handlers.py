"""One handler for each job kind: it splits the upload, processes an item and assembles the result."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from email.message import Message
from pathlib import PurePosixPath
from typing import Protocol

import httpx
import orjson
from sqlalchemy import Engine

from gateway.auth.access import require_gallery, require_scope
from gateway.jobs import splitting
from gateway.jobs.items import JobItem, list_item_files
from gateway.jobs.records import JobSpec, Task
from gateway.jobs.task_store import TaskStore
from gateway.storage.face_store import FaceStore
from gateway.storage.job_cancellation import hold_lease
from gateway.storage.pack_store import PackStore
from gateway.upstream.captures import CaptureFitter, Source
from gateway.upstream.erasure import build_enrolment_headers
from gateway.upstream.input_hashes import build_file_headers
from gateway.upstream.messages import UpstreamRequest, build_query, encode_multipart
from gateway.upstream.service_client import ServiceClient
from rilievo.errors import ConflictError, UnavailableError
from rilievo.io.archives import stream_zip
from rilievo.io.directories import PHOTO_SUFFIXES, VIDEO_SUFFIXES
from rilievo.io.files import WARNING_CODES_HEADER, WARNING_HEADER
from rilievo.io.measurement_tables import encode_measurement_table
from rilievo.io.media_kinds import detect_source
from rilievo.schemas.base import Options
from rilievo.schemas.captures import FittingOptions
from rilievo.schemas.faces import PhotoToDepthOptions, PhotoToMeshOptions
from rilievo.schemas.galleries import IDEMPOTENCY_HEADER, EnrolOptions
from rilievo.schemas.jobs import BulkEnrolOptions, JobKind
from rilievo.schemas.keys import KeyRecord
from rilievo.schemas.measurements import CaptureMeasurementOptions, NamedMeasurements
from rilievo.schemas.names import build_gallery_path, validate_name
from rilievo.schemas.sequences import SequenceOptions, TrackingEvent
from rilievo.server.uploads import Upload

# The file extension and the content of a job's result.
JobResult = tuple[str, Iterator[bytes]]

_NO_RESULT = "The job has no result: it was cancelled, or its `errors` field gives the cause."


class JobHandler(Protocol):
    """The behaviour that differs between job kinds."""

    options_type: type[Options]

    def get_services(self, task: Task) -> list[ServiceClient]:
        """Return the services that must be up before `task` can run."""

    async def validate(self, key: KeyRecord, spec: JobSpec) -> None:
        """Raise, before the upload is read, if `key` may not submit the job or if every item would fail."""

    def split(self, uploads: list[Upload], spec: JobSpec) -> list[JobItem]:
        """Split the uploaded files into items."""

    async def run(self, task: Task, store: TaskStore) -> JobItem:
        """Process one item and return its output. It must be idempotent: a killed worker's item runs again."""

    def build_result(self, outputs: Iterable[JobItem]) -> JobResult:
        """Assemble the items' outputs into one file."""


JobHandlers = Mapping[JobKind, JobHandler]


@dataclass
class _DepthJobHandler:
    depth: ServiceClient
    packs: PackStore
    path: str
    options_type: type[Options]

    def get_services(self, task: Task) -> list[ServiceClient]:
        return [self.depth]

    async def validate(self, key: KeyRecord, spec: JobSpec) -> None:
        require_scope(key, ["faces"])

    def _build_request(self, task: Task) -> UpstreamRequest:
        query = build_query(self.options_type.model_validate(task.spec.options))
        pack = self.packs.resolve_for_job(task.spec.pack)
        return UpstreamRequest("POST", self.path, query, task.item.data, pack=pack)


class _PhotoJobHandler(_DepthJobHandler):
    def split(self, uploads: list[Upload], spec: JobSpec) -> list[JobItem]:
        return splitting.build_photo_items(uploads)

    async def run(self, task: Task, store: TaskStore) -> JobItem:
        request = self._build_request(task)
        if detect_source(task.item.data) == "video":
            body, body_headers = await asyncio.to_thread(encode_multipart, "video", list_item_files(task.item))
            request = replace(request, body=body, headers=body_headers)
        response = await self.depth.send(request)
        headers = Message()
        headers["content-disposition"] = response.headers.get("content-disposition", "")
        name = task.item.name + PurePosixPath(headers.get_filename("")).suffix
        warning, codes = (response.headers.get(header.lower()) for header in (WARNING_HEADER, WARNING_CODES_HEADER))
        return JobItem(task.item.path, name, response.content, warning, codes.split(",") if codes else ())

    def build_result(self, outputs: Iterable[JobItem]) -> JobResult:
        return "zip", stream_zip((output.name, [output.data]) for output in outputs)


class _MeasurementJobHandler(_PhotoJobHandler):
    """Stores each item's JSON under the name of the result's format."""

    def split(self, uploads: list[Upload], spec: JobSpec) -> list[JobItem]:
        return splitting.build_measurement_items(uploads)

    async def run(self, task: Task, store: TaskStore) -> JobItem:
        options, item = CaptureMeasurementOptions.model_validate(task.spec.options), task.item
        source: Source = "scan" if options.fx else _detect_file_source(item.path, item.data) or "scan"
        body, headers = await asyncio.to_thread(encode_multipart, source, list_item_files(item))
        query = build_query(options.select_for(source).model_copy(update={"format": "json"}))
        response = await self.depth.send(replace(self._build_request(task), query=query, body=body, headers=headers))
        result = NamedMeasurements(name=item.path, **orjson.loads(response.content))
        data, warning = result.model_dump_json().encode(), " ".join(result.warnings)
        return JobItem(item.path, options.format, data, warning, result.warning_codes)

    def build_result(self, outputs: Iterable[JobItem]) -> JobResult:
        if not (items := list(outputs)):
            raise ConflictError(_NO_RESULT)
        if items[0].name == "json":
            return _join_json_items(items)
        rows = ((item.path, NamedMeasurements.model_validate_json(item.data)) for item in items)
        return "csv", iter([encode_measurement_table(rows)])


class _SequenceJobHandler(_DepthJobHandler):
    """Stores poses and expressions, which are 1/140 of the size of the meshes that `build_result` computes."""

    def split(self, uploads: list[Upload], spec: JobSpec) -> list[JobItem]:
        return [splitting.build_video_item(uploads)]

    async def run(self, task: Task, store: TaskStore) -> JobItem:
        item, request = task.item, replace(self._build_request(task), stream_response=True)
        if item.is_directory:
            body, headers = await asyncio.to_thread(lambda: encode_multipart("image", list_item_files(item)))
            request = replace(request, body=body, headers=headers)
        stream, partial_line = (await self.depth.send(request)).stream, b""
        assert stream is not None
        interrupted_error = UnavailableError("The depth service stopped before the end of the video.")
        try:
            async with aclosing(stream):
                async for chunk in stream:
                    *lines, partial_line = (partial_line + chunk).split(b"\n")
                    for event in map(TrackingEvent.model_validate_json, lines):
                        if event.problem:
                            raise event.problem.to_exception()
                        await asyncio.to_thread(store.record_frame_progress, task.job_id, event.done, event.total)
                        if event.animation:
                            file_format, warning = SequenceOptions(**task.spec.options).format, " ".join(event.warnings)
                            return JobItem(item.path, file_format, event.animation, warning, event.warning_codes)
        except httpx.TransportError as error:
            raise interrupted_error from error
        raise interrupted_error

    def build_result(self, outputs: Iterable[JobItem]) -> JobResult:
        from rilievo.io.meshes.animation import Animation

        for output in outputs:
            file_format = SequenceOptions.model_validate({"format": output.name}).format
            return file_format, Animation.decode(output.data).iter_chunks(file_format)
        raise ConflictError(_NO_RESULT)


@dataclass
class _EnrolJobHandler:
    engine: Engine
    depth: ServiceClient
    signature: ServiceClient
    faces: FaceStore
    captures: CaptureFitter
    options_type: type[Options] = BulkEnrolOptions

    def get_services(self, task: Task) -> list[ServiceClient]:
        return [self.signature, self.depth] if _detect_task_source(task) else [self.signature]

    async def validate(self, key: KeyRecord, spec: JobSpec) -> None:
        require_scope(key, ["enrol"])
        require_gallery(key, spec.options["gallery"])
        await self.signature.send(UpstreamRequest("GET", build_gallery_path(spec.options["gallery"], "summary")))
        await self.captures.resolve_pack(None, spec.options.get("model"))

    def split(self, uploads: list[Upload], spec: JobSpec) -> list[JobItem]:
        return splitting.build_capture_items(uploads, spec.options.get("skip_folders"))

    async def run(self, task: Task, store: TaskStore) -> JobItem:
        options, item = BulkEnrolOptions.model_validate(task.spec.options), task.item
        path = build_gallery_path(options.gallery, options.role, item.name, "samples")
        if source := _detect_task_source(task):
            files = list_item_files(item)
            fitting_options = FittingOptions(face=options.face, model=options.model, check_person=options.check_person)
            fit = await self.captures.fit(options.gallery, source, *encode_multipart(source, files), fitting_options)
            body = fit.content
            headers = await build_file_headers(self.faces, source, (data for _, data in files), fitting_options)
        else:
            filename = PurePosixPath(item.path).name + (".zip" if item.is_directory else "")
            body, headers = encode_multipart("sequence", [(filename, item.data)])
        headers |= build_enrolment_headers(task.spec.erasure_marker)
        headers[IDEMPOTENCY_HEADER] = f"{task.job_id}-{task.position}"
        request = UpstreamRequest("POST", path, build_query(options, EnrolOptions), body, headers)
        async with hold_lease(self.engine, task.job_id, task.position):
            response = await self.signature.send(request)
            enrolment = {"item": item.path, "name": validate_name(item.name)} | orjson.loads(response.content)
            output = JobItem(item.path, item.name, orjson.dumps(enrolment))
            # Stored under the lease, so that the result is complete when a cancellation returns.
            await asyncio.to_thread(store.finish_item, task.job_id, task.position, output)
        return output

    def build_result(self, outputs: Iterable[JobItem]) -> JobResult:
        return _join_json_items(outputs)


def _join_json_items(outputs: Iterable[JobItem]) -> JobResult:
    return "json", iter([b'{"items":[' + b",".join(output.data for output in outputs) + b"]}"])


def _detect_task_source(task: Task) -> Source | None:
    """Return None for meshes that are already fitted, whose directory may also contain their textures."""
    if task.spec.options.get("scans"):
        return "scan"
    sources = {_detect_file_source(*file) for file in list_item_files(task.item)}
    return sources.pop() if len(sources) == 1 else None


def _detect_file_source(name: str, data: bytes) -> Source | None:
    """Fall back on the suffix, so that a damaged photo or video does not get the error of a mesh reader."""
    if source := detect_source(data):
        return source
    suffix = PurePosixPath(name).suffix.lower()
    return "image" if suffix in PHOTO_SUFFIXES else "video" if suffix in VIDEO_SUFFIXES else None


def create_job_handlers(
    engine: Engine, depth: ServiceClient, signature: ServiceClient, packs: PackStore, faces: FaceStore
) -> JobHandlers:
    """Create the handler of each job kind."""
    return {
        "mesh": _PhotoJobHandler(depth, packs, "/v1/mesh", PhotoToMeshOptions),
        "depth": _PhotoJobHandler(depth, packs, "/v1/depth", PhotoToDepthOptions),
        "sequence": _SequenceJobHandler(depth, packs, "/track", SequenceOptions),
        "measurements": _MeasurementJobHandler(depth, packs, "/v1/measurements", CaptureMeasurementOptions),
        "enrol": _EnrolJobHandler(engine, depth, signature, faces, CaptureFitter(depth, signature, packs)),
    }
