"""Reports TPIR against FPIR for each group of people."""

from collections.abc import Mapping, Sequence
from typing import Any

from signature_service.evaluation.outcomes import REPORTED_FPIRS, SearchOutcomes

Groups = Mapping[str, Sequence[int]]  # the indices of the people with each label, such as "gender=female"


def summarize_outcomes(outcomes: SearchOutcomes) -> dict[str, Any]:
    """Return the search counts, the rates at the gallery's threshold, and the TPIR at fixed FPIRs."""
    counts = {"mated": int(outcomes.mated.sum()), "non_mated": int((~outcomes.mated).sum())}
    return counts | outcomes.compute_metrics() | {"tpir_at_fpir": outcomes.compute_tpir_at_fpirs()}


def split_outcomes(outcomes: SearchOutcomes, groups: Groups) -> dict[str, SearchOutcomes]:
    """Return the searches of each group that has a mated probe."""
    selections = {label: outcomes.select_people(people) for label, people in groups.items()}
    return {label: selected for label, selected in selections.items() if selected.mated.any()}


def list_rate_rows(outcomes_by_label: Mapping[str, SearchOutcomes]) -> list[list[str]]:
    """Return a header and a row of formatted counts and rates for each label."""
    rows = [["probes", "mated", "non-mated", "rank-1", "TPIR", "FPIR"]]
    rows[0] += [f"TPIR at {rate:.1%}" for rate in REPORTED_FPIRS]
    for label, outcomes in outcomes_by_label.items():
        summary = summarize_outcomes(outcomes)
        fpir = None if summary["dda"] is None else 1 - summary["dda"]
        rates = summary["rank1"], summary["found"], fpir, *summary["tpir_at_fpir"].values()
        rows.append([label, str(summary["mated"]), str(summary["non_mated"]), *map(format_rate, rates)])
    return rows


def format_rate(rate: float | None) -> str:
    """Return `rate` as a percentage, or a dash for None."""
    return "-" if rate is None else f"{rate:.2%}"
