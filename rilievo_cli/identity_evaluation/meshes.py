"""Evaluates identification from mesh captures, for each protocol, SRR and matcher."""

import itertools
from typing import Any

from tqdm import tqdm

from rilievo.schemas.galleries import Matcher
from rilievo_cli import capture_datasets
from rilievo_cli.identity_evaluation.evaluation import Evaluation
from signature_service.evaluation import Protocol, report
from signature_service.evaluation.plan import list_triangle_selections, select_matchers, select_protocols
from signature_service.evaluation.protocols import evaluate_protocol
from signature_service.priors import find_prior


def evaluate_meshes(
    evaluation: Evaluation,
    srrs: tuple[int, ...],
    matchers: tuple[Matcher, ...],
    protocols: tuple[Protocol, ...],
    **reader_options: Any,
) -> None:
    """Print the report and write the plot. `reader_options` are the parameters of `create_capture_reader`."""
    reader, rate = capture_datasets.create_capture_reader(**reader_options), evaluation.rate
    directory, distractors = evaluation.directory, evaluation.distractors
    captures_by_name = capture_datasets.read_people(reader, directory, exclude=distractors)
    people, groups = list(captures_by_name.values()), evaluation.read_groups(list(captures_by_name))
    non_mated = capture_datasets.read_distractors(reader, distractors, exclude=directory) if distractors else []
    capture_datasets.report_collapsed(reader)

    results, pin, usable_matchers = [], reader.pin, select_matchers(matchers, people)
    runs = list(itertools.product(select_protocols(protocols, people), list_triangle_selections(srrs, reader).items()))
    for protocol, (srr, columns) in tqdm(runs, "Measuring", disable=None):
        prior = find_prior(pin.topology, pin.source, pin.model_sha256, reader.triangles[columns])
        selected = [[capture[:, columns] for capture in person] for person in people]
        probes = [capture[:, columns] for capture in non_mated]
        for matcher, outcome in evaluate_protocol(selected, probes, protocol, usable_matchers, rate, prior).items():
            results.append(report.EvaluationResult(protocol, matcher, srr, len(columns), outcome))

    counts = {"people": len(people), "captures": sum(map(len, people)), "distractors": len(non_mated)}
    rows = [
        {name: getattr(result, name) for name in ("protocol", "matcher", "srr", "triangles")}
        | report.build_result_record(result.outcomes, groups)
        for result in results
    ]
    tables = f"{report.format_table(results)}\n\n{report.format_best_result(results, groups)}"
    evaluation.print_report(counts, {"results": rows}, tables)
    report.plot_det(results, evaluation.plot)
