"""Rejects a sample that is clearly not the person under whose name it is enrolled."""

from dataclasses import dataclass

from rilievo.arrays import Floats
from rilievo.errors import IdentityMismatchError
from signature_service.configuration import EmbeddingPin, Pin
from signature_service.matching.fitting import AnyModel, fit_mismatch_model
from signature_service.matching.frames import Captures
from signature_service.matching.model import GalleryModel


@dataclass(frozen=True)
class PersonCheck:
    """A gallery's `model`, and the `pin` that it was fitted for. Either is None if the gallery had none."""

    pin: Pin | EmbeddingPin | None
    model: AnyModel | None

    def require_same_person(self, pin: Pin | EmbeddingPin, samples: Captures, frames: Floats) -> None:
        """Raise `IdentityMismatchError` if the new sample `frames` (frames, N) is clearly not the person of `samples`.

        `pin` is the gallery's current pin. It differs from `self.pin` if a concurrent request set it.
        """
        model = self.model
        is_same_pin = self.pin is pin or (self.pin is not None and self.pin.model_dump() == pin.model_dump())
        # The mismatch threshold of a `CohortModel` was calibrated without other people.
        if not (isinstance(model, GalleryModel) and is_same_pin):
            model = fit_mismatch_model(samples, pin.find_prior())
        if (threshold := model.compute_mismatch_threshold()) is None:
            return
        (score,) = model.prepare_people([samples]).match_probe(frames).compute_scores(model)
        if score < threshold:
            raise IdentityMismatchError(
                f"The capture is not the person who is enrolled under that name: it scores {score:.1f} against their "
                f"samples, and the minimum is {threshold:.1f}. Nothing was enrolled. Check the name. If it is right, "
                "send a better capture or pass check_person=false."
            )
