"""Options and records of anthropometric measurements."""

from typing import Literal, Self

from pydantic import BaseModel, Field

from rilievo.schemas.base import Options
from rilievo.schemas.faces import FitOptions, Vector
from rilievo.schemas.scans import Units

MeasurementFormat = Literal["json", "csv"]
MeasurementSource = Literal["image", "video", "scan"]

# The two landmarks of each measurement, in the order of the response.
MEASUREMENT_LANDMARKS = {
    "interpupillary_distance": ("pupil_left", "pupil_right"),
    "monocular_pd_left": ("pupil_left", "sellion"),
    "monocular_pd_right": ("pupil_right", "sellion"),
    "intercanthal_width": ("endocanthion_left", "endocanthion_right"),
    "biocular_width": ("exocanthion_left", "exocanthion_right"),
    "bizygomatic_breadth": ("zygion_left", "zygion_right"),
    "menton_sellion_length": ("menton", "sellion"),
    "sublabiale_sellion_length": ("sublabiale", "sellion"),
    "nose_length": ("sellion", "subnasale"),
    "nose_width": ("alare_left", "alare_right"),
    "nose_protrusion": ("subnasale", "pronasale"),
    "nasal_bridge_width": ("maxillofrontale_left", "maxillofrontale_right"),
    "mouth_width": ("cheilion_left", "cheilion_right"),
}


class MeasurementOptions(Options):
    """The query of `GET /v1/faces/{id}/measurements`."""

    format: MeasurementFormat = Field("json", description="`csv` has a header and one row, without the landmarks.")


class ScanUnitOptions(Options):
    """The options that apply only to a scan. With `fx`, `cx` and `cy` are those of the depth image."""

    units: Units | None = Field(None, description="A scan's length unit. Default: inferred from the face's size.")
    fx: float | None = Field(None, ge=10, le=1e6, description="Focal length in px. Marks a scan as a depth image.")
    fy: float | None = Field(None, ge=10, le=1e6, description="A depth image's vertical focal length. Default: `fx`.")


class CaptureMeasurementOptions(MeasurementOptions, ScanUnitOptions, FitOptions):
    """The query of `POST /v1/measurements`."""

    def select_for(self, field: MeasurementSource) -> Self:
        """Return only the options that apply to the kind of input `field`, as for one item of a mixed batch."""
        unused = {"method", "detail", "face", "focal_px"} if field == "scan" else set(ScanUnitOptions.model_fields)
        return self.model_validate(self.model_dump(exclude=unused, exclude_unset=True))


class MeasurementScale(BaseModel):
    """The source of the metric scale, and its relative standard deviation."""

    source: Literal["prior", "ipd", "scan"] = Field(description="A mean adult's size, `ipd_mm`, or a scan's unit.")
    relative_error: float


class Measurement(BaseModel):
    """The distance between two landmarks. A monocular PD is its component along the line through the pupils."""

    value_mm: float
    error_mm: float = Field(description="One standard deviation, including the error of the scale.")
    landmarks: tuple[str, str]


class Measurements(BaseModel):
    """The measurements of one face. Left and right are the subject's."""

    scale: MeasurementScale
    measurements: dict[str, Measurement]
    landmarks: dict[str, Vector] = Field(description="Head-frame mm, on the neutral face.")
    faces_found: int = Field(description="The maximum number of faces detected in any one photo; 1 for a scan.")
    warnings: list[str] = Field(description="Human-readable descriptions of the fit's quality issues.")
    warning_codes: list[str] = Field(description="A stable code for each entry of `warnings`, in order.")


class NamedMeasurements(Measurements):
    """The measurements of one input of a job or a command."""

    name: str = Field(description="The input's path.")


class MeasurementsResult(BaseModel):
    """The result of a `measurements` job with `format=json`."""

    items: list[NamedMeasurements]
