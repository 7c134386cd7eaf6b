"""Erasure across all stores: the gallery, then the jobs and the face cache."""

import asyncio

from fastapi import Request

from gateway.api.guard import get_resources
from gateway.upstream.messages import UpstreamRequest
from rilievo.errors import NotFoundError, UnavailableError
from rilievo.schemas.erasure import ErasureReceipt
from rilievo.schemas.names import build_gallery_path

_INCOMPLETE = "The erasure is incomplete: {}. Repeat the request until the status is 204 or 404."


async def erase_everywhere(
    request: Request, gallery: str, *segments: str, name: str | None = None, sample_id: str | None = None
) -> None:
    """Delete the path `segments` of `gallery` in the signature service, then remove the gateway's copies.

    The target is the person `name` in either role, the sample `sample_id`, or, if both are None, the whole gallery.
    Every step also runs if the gallery does not contain the target: it may be only in a queued job, or an earlier
    attempt may have failed after the first step.
    """
    resources, path = get_resources(request), build_gallery_path(gallery, *segments)
    response = await resources.signature.send(UpstreamRequest("DELETE", path, idempotent=False))
    receipt = ErasureReceipt.model_validate_json(response.content)
    name = name or receipt.name  # erasing a person's last sample erases the person
    await resources.faces.invalidate_faces(receipt.photo_hashes)
    was_in_jobs = await asyncio.to_thread(resources.jobs.purge, gallery, name, sample_id, receipt.photo_hashes)
    if receipt.photo_hashes:
        try:
            await resources.faces.evict_invalid_faces()
        except UnavailableError as error:
            raise UnavailableError(_INCOMPLETE.format("the face cache is unavailable"), retry_after_s=2) from error
    if not receipt.is_log_truncated:
        cause = "a long read, such as an export, or a full disk keeps the deleted rows in SQLite's write-ahead log"
        raise UnavailableError(_INCOMPLETE.format(cause), retry_after_s=5)
    if receipt.not_found_detail and not was_in_jobs:
        raise NotFoundError(receipt.not_found_detail)
