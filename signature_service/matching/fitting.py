"""Selects a gallery's kind of model by the contents of its prior."""

from collections.abc import Sequence
from typing import TypeAlias

from signature_service.matching.cohort import CohortModel, CohortPrior, SampleSet
from signature_service.matching.frames import Captures
from signature_service.matching.model import MAX_CAPTURES, GalleryModel, PooledPeople, fit_gallery_model
from signature_service.matching.plda import Prior

AnyPrior: TypeAlias = Prior | CohortPrior
AnyModel: TypeAlias = GalleryModel | CohortModel
PreparedPeople: TypeAlias = PooledPeople | SampleSet  # the result of a model's `prepare_people`


def fit_model(people: Sequence[Captures], prior: AnyPrior | None) -> AnyModel:
    """Fit the model of one or more `people`, each a sequence of stored captures."""
    return CohortModel.fit(people, prior) if isinstance(prior, CohortPrior) else fit_gallery_model(people, prior)


def fit_mismatch_model(samples: Captures, prior: AnyPrior | None) -> AnyModel:
    """Fit the model that decides, without other people, whether a capture shows the person of `samples`."""
    return fit_model([samples[-MAX_CAPTURES:]], prior.remove_norm_limit() if isinstance(prior, CohortPrior) else prior)
