"""python -m training.signature_appearance: rebuilds the signature pack of the built-in embedding network."""

from collections.abc import Sequence

from rilievo.io.packs import BUILTIN_DIR, SUFFIX
from rilievo.schemas.models import EMBEDDING_MODEL, EMBEDDING_MODEL_SHA256
from signature_service.matching.cohort import CohortPrior
from training.context import TrainingContext
from training.london import Person, fit_london_people
from training.signature_cohort import CohortSettings, train_cohort_prior, write_cohort_pack
from training.signature_metrics import learn_embedding_metric
from training.source_embeddings import ImageEmbedder
from training.source_people import build_person, read_london_groups

PACK_NAME = "signature-appearance-1"
_SETTINGS = CohortSettings(
    learn_embedding_metric,
    local_dimension=15,
    extra_comparisons=30,
    mismatch_fnmr=0.05,
    covariance_shrinkage=0.5,
    radius_quantile=0.75,
    safety_factor=1,
)


def train_appearance_prior(context: TrainingContext, people: Sequence[Person]) -> CohortPrior:
    """Train on the London subjects `people`. An evaluation passes only those whom it does not report on."""
    embedder, groups = ImageEmbedder(context), read_london_groups(context)
    training_people = [build_person(embedder.embed_london_person(person), groups[person.name]) for person in people]
    return train_cohort_prior(training_people, _SETTINGS, PACK_NAME)


def main() -> None:
    """Train on all London subjects, and write the pack to `models/`."""
    context = TrainingContext()
    prior = train_appearance_prior(context, fit_london_people(context))
    description = f"A metric, a synthetic cohort and a calibration for the embeddings of {EMBEDDING_MODEL}."
    pack = write_cohort_pack(prior, description, {"embedding_sha256": EMBEDDING_MODEL_SHA256})
    (BUILTIN_DIR / f"{PACK_NAME}{SUFFIX}").write_bytes(pack)


if __name__ == "__main__":
    main()
