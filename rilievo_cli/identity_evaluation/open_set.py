"""Evaluates identification from photos and videos, by the decisions of temporary galleries."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rilievo import Client
from rilievo.errors import BadFitError, IdentityMismatchError, MultipleFacesError, NoFaceError, RilievoError
from rilievo.schemas.galleries import Decision, Enrolment
from rilievo_cli.batch.running import build_error_entry, map_parallel
from rilievo_cli.captures import Capture
from signature_service.evaluation.outcomes import NON_MATED, Search, SearchOutcomes

FOLD_COUNT = 3
_GALLERY = "evaluation"
# These are outcomes of a gallery. Any other error is a fault of the dataset or the options, and ends the evaluation.
_REJECTIONS = (NoFaceError, MultipleFacesError, BadFitError, IdentityMismatchError)


@dataclass
class OpenSetEvaluation:
    """Leaves a third of the people out of each of three galleries.

    Each capture of a person is a non-mated probe of the gallery that lacks them. Each capture after their first
    `sample_count` is also a mated probe of the next gallery. A rejected mated probe or enrolment counts as a miss.
    """

    client: Client
    settings: Mapping[str, Any]  # keywords of `create_gallery`
    model: str | None
    sample_count: int
    thread_count: int
    rejections: dict[Path, dict[str, Any]] = field(default_factory=dict)  # an error entry for each rejected file
    features: str | None = None  # as the galleries decided them

    def run(self, people: Sequence[Sequence[Capture]], distractors: Sequence[Capture]) -> SearchOutcomes:
        """Return the outcomes for each person's captures in `people`, and for `distractors`."""
        searches, fold_count = [], min(FOLD_COUNT, len(people))
        for fold in range(fold_count):
            samples, probes = [], [(NON_MATED, capture) for capture in distractors[fold::fold_count]]
            for person, captures in enumerate(people):
                offset = (person - fold) % fold_count
                samples += [(person, capture) for capture in captures[: self.sample_count] if offset]
                if offset < 2:
                    probes += [(person, capture) for capture in captures[self.sample_count * offset :]]
            self.client.create_gallery(_GALLERY, **self.settings)
            self._send_captures(samples, is_enrolment=True)
            self.features = self.client.gallery(_GALLERY).features or self.features
            enrolled = {person for person, _ in samples}
            for (person, _), decision in zip(probes, self._send_captures(probes, is_enrolment=False), strict=True):
                searches.append(_build_search(person, person in enrolled, decision))
            self.client.delete_gallery(_GALLERY)
        return SearchOutcomes.from_searches(searches)

    def _send_captures(self, items: Sequence[tuple[int, Capture]], *, is_enrolment: bool) -> list[Decision | None]:
        def send_capture(item: tuple[int, Capture]) -> Decision | Enrolment:
            person, capture = item
            keywords: dict[str, Any] = {capture.kind: list(capture.files), "model": self.model}
            if is_enrolment:
                return self.client.enrol(_GALLERY, str(person), **keywords)
            decision: Decision = self.client.identify(_GALLERY, top=2, **keywords)
            return decision

        decisions: list[Decision | None] = []
        # Enrolments are sequential, because their order determines the gallery's calibration folds.
        thread_count = 1 if is_enrolment else self.thread_count
        for (_, capture), outcome in map_parallel(items, send_capture, threads=thread_count, unit="capture"):
            if isinstance(outcome, _REJECTIONS):
                self.rejections[capture.files[0]] = build_error_entry(capture.files, outcome)
            elif isinstance(outcome, RilievoError):
                raise type(outcome)(f"{capture.files[0]}: {outcome.detail}") from outcome
            decisions.append(outcome if isinstance(outcome, Decision) else None)
        return decisions


def _build_search(person: int, mated: bool, decision: Decision | None) -> Search:
    if decision is None or not decision.candidates:
        return Search(person, mated, False, False, -math.inf, -math.inf)
    is_rank_one = decision.candidates[0].identity == str(person)
    scores = [*(candidate.score for candidate in decision.candidates), -math.inf]
    return Search(person, mated, is_rank_one, decision.identity is not None, scores[0], scores[is_rank_one])
