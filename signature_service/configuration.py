"""A gallery's settings, and the properties that its first capture pins. Both are stored and exported as JSON."""

from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from rilievo.arrays import Floats, Ints
from rilievo.errors import ConflictError, InvalidRequestError, SourceMismatchError, TopologyMismatchError
from rilievo.schemas import galleries
from rilievo.schemas.galleries import Features, GallerySettings, Matcher, Rate, Selection, Sha256, Srr
from signature_service.captures import AnyCapture, Capture, PrecomputedSignatures, check_selection
from signature_service.embeddings import MAX_DIMENSION, EmbeddingCapture, EmbeddingProvenance
from signature_service.matching.cohort import CohortPrior
from signature_service.matching.conditions import CONDITION_COUNT, append_conditions
from signature_service.matching.fitting import AnyPrior
from signature_service.matching.frames import compute_log_indicators
from signature_service.priors import find_column_indices, find_embedding_prior, find_prior, get_default_selection
from signature_service.s3ds import every_nth
from signature_service.topology import Topology


class Pin(BaseModel, frozen=True):
    """The topology, fitter and triangles of a gallery's first capture, which all later captures must match."""

    topology: Topology
    source: str = Field(max_length=200)
    model: str | None = Field(max_length=200)
    model_sha256: Sha256 | None
    selection: Selection
    has_conditions: bool = False  # whether each frame's pose and quality are stored

    @classmethod
    def from_capture(cls, capture: Capture, selection: Ints) -> "Pin":
        """Return the pin that `capture` sets with the triangle indices `selection` (N,)."""
        provenance = {"source": capture.source, "model": capture.model, "model_sha256": capture.model_sha256}
        return cls.model_validate({"topology": capture.topology, "selection": selection.tolist(), **provenance})

    @cached_property
    def triangles(self) -> Ints:
        """`selection` as an array (N,)."""
        return np.array(self.selection)

    @property
    def vector_length(self) -> int:
        """The length N of a stored vector."""
        return len(self.selection) + CONDITION_COUNT * self.has_conditions

    def find_prior(self) -> AnyPrior | None:
        """Return the built-in prior for the pinned fitter and triangles, if there is one."""
        return find_prior(self.topology, self.source, self.model_sha256, self.triangles)

    def compute_vectors(self, capture: AnyCapture) -> Floats:
        """Return the log indicators (frames, N) of `capture`. Raises as `check_capture` does."""
        if isinstance(capture, EmbeddingCapture):
            raise build_features_mismatch_error("shape")
        self.check_capture(capture)
        logs = compute_log_indicators(capture.compute_indicators(self.triangles))
        return append_conditions(logs, capture.conditions) if self.has_conditions else logs

    def check_topology(self, capture: Capture) -> None:
        """Raise `TopologyMismatchError` unless `capture` has the pinned topology."""
        if not self.topology.has_same_connectivity(capture.topology):
            expected, actual = self.topology.triangle_count, capture.topology.triangle_count
            cause = f"{actual} triangles, not {expected}" if actual != expected else "other triangles, or another order"
            raise TopologyMismatchError(
                f"The capture does not match the gallery's topology: it has {cause}. Fit the template of the first "
                "capture, and export it without reordering triangles or their vertices."
            )

    def check_capture(self, capture: Capture) -> None:
        """Raise `SourceMismatchError` or `TopologyMismatchError` unless `capture` matches this pin."""
        if capture.source != self.source:
            raise galleries.build_source_mismatch_error(self.source, capture.source)
        # A pack may be uploaded under any name, so names are compared only if a hash is missing.
        has_hashes = self.model_sha256 and capture.model_sha256
        if capture.model_sha256 != self.model_sha256 if has_hashes else capture.model != self.model:
            remedy = f" For a `face_id`, mesh or signature, fit again with model={self.model}." if self.model else ""
            expected, actual = (_describe_pack(fit.model, fit.model_sha256) for fit in (self, capture))
            raise SourceMismatchError(
                f"The gallery's captures were fitted by {expected}, and this one by {actual}. Their scores are not "
                f"comparable. Send the photo, video or scan itself, so that the gallery's pack fits it.{remedy}"
            )
        self.check_topology(capture)


class EmbeddingPin(EmbeddingProvenance, frozen=True):
    """The network of an `appearance` gallery's first capture. Later captures may have either `source`."""

    dimension: int = Field(ge=2, le=MAX_DIMENSION)
    has_conditions: bool = False  # whether each frame's pose and quality are stored

    @property
    def vector_length(self) -> int:
        """The length N of a stored vector."""
        return self.dimension + CONDITION_COUNT * self.has_conditions

    def find_prior(self) -> AnyPrior | None:
        """Return the built-in prior for the pinned network, if there is one."""
        return find_embedding_prior(self.model_sha256, self.dimension)

    def compute_vectors(self, capture: AnyCapture) -> Floats:
        """Return the embeddings (frames, N) of `capture`, or raise `SourceMismatchError` unless it matches this pin."""
        if not isinstance(capture, EmbeddingCapture):
            raise build_features_mismatch_error("appearance")
        if (capture.provenance.model_sha256, capture.embeddings.shape[1]) != (self.model_sha256, self.dimension):
            expected, actual = (_describe_pack(pack.model, pack.model_sha256) for pack in (self, capture.provenance))
            raise SourceMismatchError(
                f"The gallery has embeddings of {self.dimension} values from {expected}, and the capture has "
                f"{capture.embeddings.shape[1]} values from {actual}. They are not comparable. Send the photo or "
                "video itself without `model`, so that the gallery's network embeds it."
            )
        return append_conditions(capture.embeddings, capture.conditions) if self.has_conditions else capture.embeddings


def build_features_mismatch_error(gallery_features: Features) -> SourceMismatchError:
    """Return the error for a capture that lacks what a gallery of `gallery_features` compares."""
    if gallery_features == "shape":
        return SourceMismatchError("The capture has embeddings, but features=shape requires meshes or a signature.")
    return SourceMismatchError(
        "The gallery has features=appearance, which requires the pixels of an `image`, a `video` or a `face_id`. For "
        "scans, meshes and signatures, create a gallery with features=shape."
    )


def _describe_pack(name: str | None, sha256: str | None) -> str:
    return (f"the pack '{name}'" if name else "an unnamed pack") + (f" ({sha256[:12]})" if sha256 else "")


class Configuration(BaseModel, frozen=True):
    """The stored settings of a gallery. The field names are part of the database and backup formats."""

    format: Literal[1] = 1
    requested_features: Features | None = "shape"  # None lets the first capture decide; older galleries lack the field
    matcher: Matcher = "plda"
    srr: Srr | None = None
    selection: Selection | None = None
    false_accept_rate: Rate = 0.01
    pin: Pin | EmbeddingPin | None = None  # set if and only if the gallery has samples

    @property
    def features(self) -> Features | None:
        """What the gallery compares, or None if its first capture will decide."""
        if self.pin is None:
            return self.requested_features
        return "shape" if isinstance(self.pin, Pin) else "appearance"

    def with_settings(self, settings: GallerySettings) -> "Configuration":
        """Return a copy with the fields that `settings` sets. Pinned features and triangles cannot change."""
        changes = settings.model_dump(exclude_none=True, exclude={"features"}) | self._resolve_features(settings)
        if settings.srr and settings.selection:
            raise InvalidRequestError("`srr` and `selection` are mutually exclusive. Set only one.")
        if settings.selection:
            check_selection(np.array(settings.selection))
        if settings.srr or settings.selection:
            changes = {"srr": None, "selection": None} | changes
            if isinstance(self.pin, Pin) and self.pin.selection != (
                settings.selection or list(range(0, self.pin.topology.triangle_count, settings.srr or 1))
            ):
                raise ConflictError(
                    "`srr` and `selection` cannot change, because the gallery's samples store only the selected "
                    "triangles. Only `matcher` and `false_accept_rate` can; for other triangles, create a new gallery."
                )
        return self.model_copy(update=changes)

    def _resolve_features(self, settings: GallerySettings) -> dict[str, object]:
        """Return the changes that `settings.features` implies, after checking it against the other settings."""
        if self.pin and settings.features not in (None, self.features):
            raise ConflictError(
                f"`features` cannot change, because the gallery has samples of features={self.features}. Create a "
                "new gallery, and enrol the people again."
            )
        features = settings.features or self.features
        if features != "appearance":
            is_requested = settings.features or settings.matcher or settings.srr or settings.selection
            return {"requested_features": "shape"} if is_requested else {}
        if settings.matcher == "ecoc" or settings.srr or settings.selection:
            error = ConflictError if self.pin else InvalidRequestError
            raise error("matcher=ecoc, `srr` and `selection` apply only to features=shape, not to features=appearance.")
        if settings.features is None:
            return {}
        return {"requested_features": features, "matcher": "plda", "srr": None, "selection": None}

    def select_triangles(self, capture: Capture) -> Ints:
        """Return the triangle indices (N,) to measure in `capture`: the pinned, configured or default ones.

        Precomputed signatures that lack some of the default triangles supply their own selection.
        """
        if self.features == "appearance":
            raise build_features_mismatch_error("appearance")
        if isinstance(self.pin, Pin):
            self.pin.check_topology(capture)
            return self.pin.triangles
        if self.selection:
            check_selection(selection := np.array(self.selection), capture.topology)
            return selection
        if self.srr:
            return every_nth(capture.topology.triangle_count, self.srr)
        default = get_default_selection(capture.topology, capture.source, capture.model_sha256)
        if not isinstance(content := capture.content, PrecomputedSignatures):
            return default
        return content.selection if find_column_indices(default, content.selection) is None else default

    def resolve_pin(self, capture: AnyCapture) -> Pin | EmbeddingPin:
        """Return the existing pin, or else the pin that `capture` would set."""
        if self.pin:
            return self.pin
        pin: Pin | EmbeddingPin
        if isinstance(capture, Capture):
            pin = Pin.from_capture(capture, self.select_triangles(capture))
        elif self.features == "shape":
            raise build_features_mismatch_error("shape")
        else:
            pin = EmbeddingPin(**capture.provenance.model_dump(), dimension=capture.embeddings.shape[1])
        return pin.model_copy(update={"has_conditions": isinstance(pin.find_prior(), CohortPrior)})

    def compute_vectors(self, capture: AnyCapture) -> Floats:
        """Return the log indicators or embeddings (frames, N) of `capture`, after checking it against the pin."""
        return self.resolve_pin(capture).compute_vectors(capture)
