"""Conversion of photos, videos and scans for a gallery. Only meshes or embeddings reach the signature service."""

from collections.abc import Mapping
from typing import Literal

from gateway.storage.face_store import CachedFace
from gateway.storage.pack_store import PackReference, PackStore
from gateway.upstream.messages import UpstreamRequest, UpstreamResponse, build_query
from gateway.upstream.service_client import ServiceClient
from rilievo.errors import SourceMismatchError
from rilievo.schemas.captures import ConversionOptions, FittingOptions, IdentifyQuery, SignatureQuery, VerifyQuery
from rilievo.schemas.galleries import Features, GallerySummary, build_source_mismatch_error
from rilievo.schemas.models import EMBEDDING_MODEL, EMBEDDING_MODEL_SHA256
from rilievo.schemas.names import build_gallery_path

Source = Literal["image", "video", "scan"]

_MAX_CACHED_SUMMARIES = 256
_SCAN_HAS_NO_PIXELS = "The gallery has features=appearance, and a scan has no pixels. Send a photo or a video."


class CaptureFitter:
    """Converts captures to the npz of meshes or embeddings that the signature service reads."""

    def __init__(self, depth: ServiceClient, signature: ServiceClient, packs: PackStore) -> None:
        self._depth, self._signature, self._packs = depth, signature, packs
        # The last summaries of galleries that pin the built-in embedding network, in order of arrival.
        self._cached_summaries: dict[str, GallerySummary] = {}

    async def fit(
        self, gallery: str | None, source: Source, body: bytes, headers: Mapping[str, str], options: FittingOptions
    ) -> UpstreamResponse:
        """Convert the files in field `source` of the multipart `body`, by default with the pack that `gallery` pins.

        A probe photo may be converted by a cached summary, so after any error of its search, call `revalidate_summary`.
        """
        is_probe_photo = _is_probe(options) and source == "image" and not _is_group(options)
        cached = self._cached_summaries.get(gallery) if gallery and is_probe_photo else None
        summary = cached or await self._read_summary(gallery)
        features = _select_features(summary, options)
        if features == "appearance" and source == "scan":
            raise SourceMismatchError(_SCAN_HAS_NO_PIXELS)
        if features == "shape" and summary and summary.source not in (None, source):
            raise build_source_mismatch_error(str(summary.source), source)
        pack, query = await self.resolve_pack(summary, options.model), _build_conversion_query(options, features)
        return await self._depth.send(UpstreamRequest("POST", "/capture", query, body, headers, pack))

    async def convert_cached_face(self, gallery: str | None, face: CachedFace, options: FittingOptions) -> bytes:
        """Convert a fitted face. Its meshes name the pack that fitted them, which the gallery checks."""
        summary = await self._read_summary(gallery)
        features = _select_features(summary, options)
        pack = await self.resolve_pack(summary, None) if features == "appearance" else None
        query = _build_conversion_query(options, features)
        return (await self._depth.send(UpstreamRequest("POST", "/capture/face", query, face.model, pack=pack))).content

    async def revalidate_summary(self, gallery: str) -> bool:
        """Return whether a cached summary was stale, because the gallery was replaced by one with another pin.

        The signature service checks each capture against the pin, so a stale summary can only cause an error.
        """
        if self._cached_summaries.pop(gallery, None) is None:
            return False
        await self._read_summary(gallery)
        return gallery not in self._cached_summaries

    async def require_embedder(self) -> None:
        """Raise `ConflictError` with the remedy if there is neither the built-in nor an uploaded embedding network."""
        if not any(record.kind == "embedding" for record in await self._packs.list_records()):
            await self._depth.send(UpstreamRequest("GET", "/embedder"))

    async def _read_summary(self, gallery: str | None) -> GallerySummary | None:
        if gallery is None:
            return None
        response = await self._signature.send(UpstreamRequest("GET", build_gallery_path(gallery, "summary")))
        summary = GallerySummary.model_validate_json(response.content)
        if summary.model_sha256 == EMBEDDING_MODEL_SHA256:
            self._cached_summaries[gallery] = summary
            if len(self._cached_summaries) > _MAX_CACHED_SUMMARIES:
                del self._cached_summaries[next(iter(self._cached_summaries))]
        return summary

    async def resolve_pack(self, summary: GallerySummary | None, model: str | None) -> PackReference:
        """Return a face pack or an uploaded embedding pack. The built-in embedding network needs no pack."""
        if model is None and summary and summary.model_sha256 not in (None, EMBEDDING_MODEL_SHA256):
            return await self._packs.resolve_pinned(str(summary.model_sha256))
        is_builtin_embedding = model == EMBEDDING_MODEL and model not in self._packs.uploaded.value
        return await self._packs.resolve(None if is_builtin_embedding else model)


def _select_features(summary: GallerySummary | None, options: FittingOptions) -> Features | None:
    """Return None if the gallery has not decided, so that the depth service applies the default."""
    if summary and not isinstance(options, SignatureQuery):
        return summary.features
    if summary and summary.features == "appearance":
        raise SourceMismatchError("The gallery has features=appearance, so it uses no triangles. Leave out `gallery`.")
    return "shape"


def _build_conversion_query(options: FittingOptions, features: Features | None) -> str:
    values = options.model_dump(exclude_unset=True, include=set(ConversionOptions.model_fields))
    return build_query(ConversionOptions(**values, features=features, is_probe=_is_probe(options)))


def _is_probe(options: FittingOptions) -> bool:
    return isinstance(options, IdentifyQuery | VerifyQuery)


def _is_group(options: FittingOptions) -> bool:
    """Return whether the response reports each face's error, so that the request would not fail with it."""
    return isinstance(options, IdentifyQuery) and options.face == "all"
