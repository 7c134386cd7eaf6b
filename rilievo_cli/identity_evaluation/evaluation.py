"""The options, the groups of people and the report that every kind of dataset shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rilievo_cli.batch.running import print_status
from rilievo_cli.options import print_result
from signature_service.evaluation.groups import Groups
from signature_service.evaluation.labels import read_labels


@dataclass(frozen=True)
class Evaluation:
    """The options that apply to every kind of dataset. The field names are the command's parameter names."""

    directory: Path
    distractors: Path | None
    labels: Path | None
    rate: float
    plot: Path
    as_json: bool

    def read_groups(self, names: Sequence[str]) -> Groups:
        """Group the people `names` by --labels, and warn about what the groups omit, as after a misspelt name."""
        if self.labels is None:
            return {}
        labels = read_labels(self.labels, names)
        for warning in labels.warnings:
            print_status(f"Warning: {warning}")
        return labels.groups

    def print_report(self, counts: dict[str, int], record: dict[str, Any], tables: str) -> None:
        """Print `counts`, and `record` with --json or else `tables`."""
        text = f"{', '.join(f'{count} {name}' for name, count in counts.items())}\n\n{tables}"
        print_result(self.as_json, counts | {"false_accept_rate": self.rate} | record, text)
