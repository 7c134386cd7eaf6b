"""Records of `face=all`, which processes every face of one photo."""

from pydantic import BaseModel, Field

from rilievo.schemas.faces import FaceRecord
from rilievo.schemas.galleries import Decision


class DetectedFace(BaseModel):
    """The index and the position of one face of a photo."""

    face: int = Field(description="The face's index by size; 0 is the largest.")
    box: tuple[float, float, float, float] = Field(description="Left, top, right, bottom, in pixels.")


class RejectedFace(DetectedFace):
    """A face that was detected, but has no result."""

    code: str = Field(description="The error code that a request for this face alone would return.")
    detail: str


class GroupManifest(BaseModel):
    """The detected faces of one photo."""

    accepted: list[DetectedFace]
    rejected: list[RejectedFace]

    def list_faces(self) -> list[DetectedFace]:
        """Return the accepted and the rejected faces, in the order of their indices."""
        return sorted([*self.accepted, *self.rejected], key=lambda face: face.face)


class FaceGroup(BaseModel):
    """The fitted faces of one photo, which share one camera."""

    items: list[FaceRecord] = Field(description="Largest first. The `face` of each record is its index.")
    rejected: list[RejectedFace] = Field(description="The faces that could not be fitted.")


class FaceDecision(Decision, DetectedFace):
    """The identification of one face of a photo."""

    duplicate_of: int | None = Field(None, description="The index of a face that matches the same identity better.")


class GroupDecision(BaseModel):
    """The identification of every face of one photo."""

    items: list[FaceDecision | RejectedFace] = Field(description="One entry for each face, largest first.")
