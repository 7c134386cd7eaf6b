"""Parses an uploaded capture of one person, given as meshes, as precomputed signatures or as embeddings."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TypeAlias

import numpy as np
from pydantic import ValidationError

from rilievo.arrays import Floats, Ints
from rilievo.errors import InvalidRequestError, TooLargeError, TopologyMismatchError
from rilievo.io.meshes.readers import FitProvenance, Frames, read_sequence
from rilievo.io.meshes.readers.arrays import MAX_JSON_BYTES
from rilievo.io.meshes.readers.formats import detect_format
from rilievo.io.meshes.readers.frames import SEQUENCE_LIMITS, check_size
from rilievo.io.text import strip_bom
from rilievo.schemas.galleries import EXTERNAL, Signatures
from rilievo.server.scheduler import run_checkpoint
from rilievo.server.uploads import Upload
from signature_service.embeddings import EmbeddingCapture, read_embedding_capture
from signature_service.npz_arrays import open_npz_with, read_conditions
from signature_service.priors import find_column_indices
from signature_service.s3ds import reject_collapsed, signatures
from signature_service.topology import Topology

MAX_INDICATORS = 20_000_000  # frames x triangles


@dataclass(frozen=True)
class PrecomputedSignatures:
    """Indicators that were computed earlier, and the triangle indices of their columns."""

    selection: Ints  # (N,)
    ratios: Floats  # (frames, N)


@dataclass(frozen=True)
class Capture:
    """One recording of a person, and the fitter that produced it. `unfit` is the reason why galleries reject it."""

    topology: Topology
    content: Frames | PrecomputedSignatures
    source: str = EXTERNAL
    model: str | None = None
    model_sha256: str | None = None
    unfit: str | None = None
    conditions: Floats | None = None  # (frames, 4) from `read_conditions`

    @classmethod
    def from_frames(cls, frames: Frames) -> "Capture":
        """Create a capture from meshes, with the provenance that their file records."""
        return cls(Topology.from_mesh(frames.vertices, frames.triangles), frames).with_provenance(frames.provenance)

    def with_provenance(self, provenance: FitProvenance) -> "Capture":
        """Return this capture with the source and pack of `provenance`, unless it is an external program."""
        if provenance.source in (None, EXTERNAL):  # an external program's `model` names no Rilievo pack
            return self
        return replace(self, **asdict(provenance))

    def compute_indicators(self, selection: Ints) -> Floats:
        """Return the indicators (frames, N) of the triangles `selection` (N,)."""
        if isinstance(self.content, Frames):
            if (count := len(self.content.vertices) * len(selection)) > MAX_INDICATORS:
                detail = f"Frames x triangles is {count:,}; the maximum is {MAX_INDICATORS:,}."
                raise TooLargeError(f"{detail} Send fewer frames, or increase `srr`.")
            return signatures(self.content.vertices, self.content.triangles, selection)
        if (columns := find_column_indices(selection, self.content.selection)) is None:
            detail = "The signature's `selection` lacks required triangles. Create it with /v1/signatures?gallery=NAME."
            raise TopologyMismatchError(detail)
        return self.content.ratios[:, columns]


AnyCapture: TypeAlias = Capture | EmbeddingCapture


def read_capture(uploads: Sequence[Upload]) -> AnyCapture:
    """Parse the multipart fields of one capture: `sequence` files with an optional `topology`, or one `signature`."""
    fields: dict[str, list[tuple[str, bytes]]] = {"sequence": [], "topology": [], "signature": []}
    for upload in uploads:
        if upload.field not in fields:
            raise InvalidRequestError(f"Unknown field '{upload.field[:100]}'. Send `sequence` or `signature`.")
        fields[upload.field].append((upload.filename, upload.data))
    sequence, topology, signature = fields.values()
    if len(signature) == len(uploads) == 1:
        return _parse_signature(signature[0][1])
    if signature or not sequence or len(topology) > 1:
        raise InvalidRequestError("Send one capture: `sequence`, with at most one `topology`; or one `signature`.")
    if len(uploads) == 1 and detect_format(body := sequence[0][1]) == "json" and b'"signatures"' in body:
        return _parse_signature(body)
    if len(uploads) == 1 and (embedding_capture := read_embedding_capture(sequence[0][1])):
        return embedding_capture
    frames = read_sequence(sequence, topology[0] if topology else None, run_checkpoint)
    capture = Capture.from_frames(frames)
    if len(uploads) == 1 and capture.model_sha256 and (archive := open_npz_with(sequence[0][1], "quality")):
        return replace(capture, conditions=read_conditions(archive, len(frames.vertices)))
    return capture


def _parse_signature(data: bytes) -> Capture:
    if len(data) > MAX_JSON_BYTES:
        raise TooLargeError(f"`signature` has {len(data)} bytes; the maximum is {MAX_JSON_BYTES}. Send fewer frames.")
    try:
        record = Signatures.model_validate_json(strip_bom(data))
    except ValidationError as error:
        first_error = error.errors(include_input=False)[0]
        location = ".".join(map(str, first_error["loc"])) or "the top level"
        detail = f"The signature is invalid at {location}: {first_error['msg']}."
        raise InvalidRequestError(f"{detail} Send the JSON of /v1/signatures unchanged.") from None
    topology, selection = Topology(name=record.topology), np.array(record.selection)
    check_size(SEQUENCE_LIMITS, len(record.signatures), 0)
    if {len(row) for row in record.signatures} != {len(selection)}:
        raise InvalidRequestError(f"`signatures` must have 1 or more rows of length {len(selection)}, as `selection`.")
    check_selection(selection, topology)
    ratios = np.array(record.signatures)
    reject_collapsed(ratios, selection)
    if record.conditions is not None and len(record.conditions) != len(ratios):
        raise InvalidRequestError(f"`conditions` must have {len(ratios)} rows, as `signatures`.")
    conditions = None if record.conditions is None else np.array(record.conditions)
    provenance = FitProvenance(record.source, record.model, record.model_sha256, record.unfit)
    content = PrecomputedSignatures(selection, ratios.astype(np.float32))
    return Capture(topology, content, conditions=conditions).with_provenance(provenance)


def check_selection(selection: Ints, topology: Topology | None = None) -> None:
    """Raise `InvalidRequestError` if `selection` (N,) repeats a triangle, or has one that `topology` lacks."""
    indices, counts = np.unique(selection, return_counts=True)
    if counts.max() > 1:
        raise InvalidRequestError(f"`selection` repeats triangle {indices[counts.argmax()]}. List each triangle once.")
    if topology is not None and indices[-1] >= topology.triangle_count:
        detail = f"`selection` has triangle {indices[-1]}; the mesh has 0 to {topology.triangle_count - 1}."
        raise InvalidRequestError(detail)
