"""Identifies every face of one photo."""

from collections.abc import Mapping

from rilievo.schemas.galleries import MIN_RATE, Decision, IdentifyOptions
from rilievo.schemas.groups import FaceDecision, GroupDecision, GroupManifest, RejectedFace
from signature_service.captures import AnyCapture
from signature_service.search.decisions import identify_capture
from signature_service.search.index import GalleryIndex

# A photo shows one person twice only in a mirror, a picture or a collage, so a second match needs stronger evidence.
_DUPLICATE_RATE_FACTOR = 0.01


def identify_group(
    index: GalleryIndex, captures: Mapping[int, AnyCapture], manifest: GroupManifest, options: IdentifyOptions
) -> GroupDecision:
    """Decide on each of `captures`, by face index. Of the faces that match one identity, the best keeps its decision.

    The others are decided again at `_DUPLICATE_RATE_FACTOR` times the false accept rate.
    """

    def identify_face(face: int, rate: float | None) -> Decision:
        return identify_capture(index, captures[face], options.top, rate)

    decisions = {
        face.face: FaceDecision(**dict(identify_face(face.face, options.false_accept_rate)), **dict(face))
        for face in manifest.accepted
    }
    matches, best_faces = [decision for decision in decisions.values() if decision.identity], dict[str | None, int]()
    for match in sorted(matches, key=lambda match: -match.candidates[0].score):
        if (best_face := best_faces.setdefault(match.identity, match.face)) != match.face:
            strict = identify_face(match.face, max(_DUPLICATE_RATE_FACTOR * match.false_accept_rate, MIN_RATE))
            detail = f"Face {best_face} matches the same identity better, so this face has a stricter threshold."
            decisions[match.face] = match.model_copy(
                update=dict(strict) | {"detail": detail, "duplicate_of": best_face}
            )
    items: list[FaceDecision | RejectedFace] = [*decisions.values(), *manifest.rejected]
    return GroupDecision(items=sorted(items, key=lambda item: item.face))
