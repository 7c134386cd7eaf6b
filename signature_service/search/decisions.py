"""Makes identification and verification decisions, and reports the calibration, on a synchronised index."""

import numpy as np

from rilievo.arrays import Ints
from rilievo.schemas.galleries import Calibration, Candidate, Decision
from rilievo.server.timing import time_stage
from signature_service.captures import AnyCapture
from signature_service.enrolment import find_person
from signature_service.matching import ranking
from signature_service.matching.model import MIN_CALIBRATED_PEOPLE
from signature_service.matching.ranking import Probe, Ranking
from signature_service.search.index import GalleryIndex, IndexFit

_EXTRA_CANDIDATES = 8  # compensates for the quantisation error of the shortlist search
_MAX_MATCHES = 5
_SMALL_GALLERY_SIZE = 10
_SMALL_DETAIL = "With few people the threshold is strict and may reject a mated probe. Background people lower it."
_NO_FNIR_DETAIL = f"To estimate FNIR, enrol a second capture of {MIN_CALIBRATED_PEOPLE} or more of the first people."


def identify_capture(index: GalleryIndex, capture: AnyCapture, top: int, rate: float | None) -> Decision:
    """Search all identities (1:N) and list the `top` candidates. `rate` is the FPIR; None selects the gallery's."""
    gallery = index.gallery
    rate = rate or gallery.configuration.false_accept_rate
    vectors = gallery.configuration.compute_vectors(capture)
    if not gallery.samples:
        return _build_decision(None, len(vectors), None, rate, [], accepted=False)
    fit = index.get_current_fit()
    threshold = index.compute_threshold(fit, rate, gallery.identities)
    if not gallery.identities:
        return _build_decision(fit, len(vectors), threshold, rate, [], accepted=False)
    with time_stage("search"):
        probe = Probe.from_vectors(vectors)
        if gallery.configuration.matcher == "ecoc" and gallery.identities > 1:
            rows, ecoc = index.get_ecoc()
            losses = ecoc.compute_losses(index.to_ratios(vectors))
            ranked = ranking.rank_by_ecoc(probe, fit.model, index.load_people(fit.model, rows), losses)
        else:
            rows, ranked = _search_index(index, fit, probe, top)
        candidates = _build_candidates(index, rows, ranked, np.arange(min(top, len(rows))))
    return _build_decision(fit, len(vectors), threshold, rate, candidates, accepted=ranked.is_accepted(threshold))


def verify_capture(index: GalleryIndex, capture: AnyCapture, name: str, rate: float | None) -> Decision:
    """Compare `capture` with the identity `name` (1:1). `rate` is the FMR; None selects the gallery's."""
    configuration = index.gallery.configuration
    rate = rate or configuration.false_accept_rate
    rows = np.array([index.vectors.find_row(find_person(index.people, "identities", name).number)])
    vectors = configuration.compute_vectors(capture)
    fit = index.get_current_fit()
    threshold = index.compute_threshold(fit, rate, 1)
    ranked = ranking.compare_with_identity(
        Probe.from_vectors(vectors), fit.model, index.load_people(fit.model, rows), threshold
    )
    candidates = [Candidate(identity=name, score=ranked.scores[0], votes=ranked.votes[0])]
    return _build_decision(fit, len(vectors), threshold, rate, candidates, accepted=ranked.is_accepted(threshold))


def find_other_matches(index: GalleryIndex, capture: AnyCapture, name: str) -> list[Candidate]:
    """Return the identities other than `name` against which `capture` scores above the gallery's threshold."""
    gallery = index.gallery
    if not gallery.identities:
        return []
    vectors = gallery.configuration.compute_vectors(capture)
    fit = index.get_recent_fit()
    threshold = index.compute_threshold(fit, gallery.configuration.false_accept_rate, gallery.identities)
    if threshold is None:
        return []
    rows, ranked = _search_index(index, fit, Probe.from_vectors(vectors), _MAX_MATCHES + 1)
    matches = _build_candidates(index, rows, ranked, np.flatnonzero(ranked.scores > threshold))
    return [candidate for candidate in matches if candidate.identity != name][:_MAX_MATCHES]


def describe_calibration(index: GalleryIndex) -> Calibration:
    """Return the gallery's calibration state, identification threshold and estimated FNIR."""
    gallery = index.gallery
    fit = index.get_current_fit() if gallery.samples else None
    rate = gallery.configuration.false_accept_rate
    threshold = index.compute_threshold(fit, rate, gallery.identities) if fit else None
    fnir = fit.model.estimate_fnir(threshold, fit.identity_sample_counts) if fit and threshold is not None else None
    reason = _get_uncalibrated_reason(fit)
    return Calibration(
        state="uncalibrated" if reason else "calibrated",
        people=fit.model.person_count if fit else 0,
        prior=fit.prior if fit else None,
        threshold=threshold,
        expected_miss_rate=fnir,
        detail=reason or (_NO_FNIR_DETAIL if fnir is None else None),
    )


def _search_index(index: GalleryIndex, fit: IndexFit, probe: Probe, top: int) -> tuple[Ints, Ranking]:
    """Return the rows of a shortlist found with quantised vectors, and its ranking at full precision."""
    shortlist_size = max(top, ranking.SHORTLIST_SIZE) + _EXTRA_CANDIDATES
    rows = fit.quantized.find_nearest(index.vectors, fit.model.project_probe(probe.reduced), shortlist_size)
    return rows, ranking.rank_by_plda(probe, fit.model, index.load_people(fit.model, rows))


def _build_candidates(index: GalleryIndex, rows: Ints, ranked: Ranking, ranks: Ints) -> list[Candidate]:
    return [
        Candidate(identity=name, score=ranked.scores[rank], votes=ranked.votes[rank])
        for name, rank in zip(index.load_names(rows[ranked.order[ranks]]), ranks, strict=True)
    ]


def _get_uncalibrated_reason(fit: IndexFit | None) -> str | None:
    if fit is None:
        return "The gallery is empty. Enrol someone first."
    if fit.model.is_calibrated:
        return None
    return (
        f"Calibration requires at least {MIN_CALIBRATED_PEOPLE} people; the gallery has {fit.model.person_count}. "
        "Enrol more identities, or enrol captures of other people from the same fitter as background."
    )


def _build_decision(
    fit: IndexFit | None, frames: int, threshold: float | None, rate: float, candidates: list[Candidate], accepted: bool
) -> Decision:
    # A gallery of two people has a very strict threshold: acceptance is reliable, but rejection is not.
    reason = None if accepted else _get_uncalibrated_reason(fit)
    is_small = fit and not fit.model.is_pretrained and fit.model.person_count < _SMALL_GALLERY_SIZE
    return Decision(
        decision="identity" if accepted else "uncalibrated" if reason else "distractor",
        identity=candidates[0].identity if accepted else None,
        frames=frames,
        threshold=threshold,
        false_accept_rate=rate,
        candidates=candidates,
        detail=reason or (_SMALL_DETAIL if is_small and not accepted else None),
    )
