"""`rilievo gallery identify` and `verify`: 1:N search and 1:1 verification."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import rilievo
from rilievo.errors import RilievoError
from rilievo.schemas.captures import GroupCaptureOptions
from rilievo.schemas.galleries import Decision, IdentifyOptions, VerifyOptions
from rilievo.schemas.groups import GroupDecision, RejectedFace
from rilievo_cli.batch.running import build_error_entry, format_inputs, map_parallel
from rilievo_cli.captures import Capture, CaptureReadOptions
from rilievo_cli.commands.gallery.options import add_capture_options, add_client_options
from rilievo_cli.commands.gallery.output import print_results
from rilievo_cli.options import add_route_options, validate_options

EXIT_NOT_VERIFIED = 3

_captures_argument = click.argument("paths", nargs=-1, required=True, metavar="CAPTURE...", type=Path)


@click.command()
@click.argument("gallery")
@_captures_argument
@add_route_options(IdentifyOptions)
@add_client_options
@functools.partial(add_capture_options, model=GroupCaptureOptions)
def identify(client: "rilievo.Client", gallery: str, **kwargs: Any) -> None:
    """Identify the person in each capture, if they are enrolled.

    \b
    Examples:
      rilievo gallery identify staff probe.npz --json
      rilievo gallery identify staff team.jpg --face all
    """
    options = validate_options(IdentifyOptions, **{name: kwargs.pop(name) for name in IdentifyOptions.model_fields})
    _run_decisions(functools.partial(client.identify, gallery, **options.model_dump()), **kwargs)


@click.command()
@click.argument("gallery")
@click.argument("name")
@_captures_argument
@add_route_options(VerifyOptions)
@add_client_options
@add_capture_options
def verify(client: "rilievo.Client", gallery: str, name: str, false_accept_rate: float | None, **kwargs: Any) -> None:
    """Check that each capture shows NAME; exit with 3 if one does not.

    \b
    Example:
      rilievo gallery verify staff ada probe.npz && echo welcome
    """
    options = validate_options(VerifyOptions, false_accept_rate=false_accept_rate)
    if not _run_decisions(functools.partial(client.verify, gallery, name, **options.model_dump()), **kwargs):
        raise SystemExit(EXIT_NOT_VERIFIED)


def _run_decisions(
    decide: Callable[..., Decision | GroupDecision],
    paths: list[Path],
    read_options: CaptureReadOptions,
    threads: int,
    as_json: bool,
) -> bool:
    """Calls `decide` on each capture and prints the decisions. Returns whether every capture matched an identity."""

    def decide_capture(capture: Capture) -> Decision | GroupDecision:
        return decide(**read_options.build_keywords(capture))

    results, errors, lines = [], [], []
    captures = read_options.find_captures(paths)
    for capture, outcome in map_parallel(captures, decide_capture, threads=threads, unit="capture"):
        if isinstance(outcome, RilievoError):
            errors.append(build_error_entry(capture.files, outcome))
        else:
            results.append({"inputs": list(map(str, capture.files)), **outcome.model_dump()})
            lines += [f"{format_inputs(capture.files)}: {line}" for line in _format_outcome(outcome)]
    print_results(results, errors, as_json, *lines)
    return all(result.get("decision") == "identity" for result in results)


def _format_outcome(outcome: Decision | GroupDecision) -> list[str]:
    if isinstance(outcome, Decision):
        return [_format_decision(outcome)]
    corners = (",".join(f"{value:.0f}" for value in item.box[:2]) for item in outcome.items)
    return [
        f"face {item.face} at {corner}: {_format_decision(item)}"
        for item, corner in zip(outcome.items, corners, strict=True)
    ]


def _format_decision(decision: Decision | RejectedFace) -> str:
    if isinstance(decision, RejectedFace):
        return f"rejected. {decision.detail}"
    if decision.decision == "uncalibrated" or not decision.candidates:
        return f"undecided. {decision.detail or ''}"
    best = decision.candidates[0]
    scores = f"score {best.score:.2f}, threshold {decision.threshold:.2f}"
    return f"{decision.identity} ({scores})" if decision.identity else f"no match (closest: {best.identity}, {scores})"
