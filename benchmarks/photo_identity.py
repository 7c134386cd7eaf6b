"""Identification of real people, with the service's captures, scores and thresholds.

python -m benchmarks.photo_identity london --features shape    # by person; needs the fold packs of `python -m training`
python -m benchmarks.photo_identity unseen --features shape    # the built-in packs on ORL and the Congress portraits
python -m benchmarks.photo_identity clips --features shape     # the built-in packs on parts of real videos
"""

import csv
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import av
import click
import numpy as np
from PIL import Image, ImageFilter

from benchmarks.harness import report_failures
from depth_service.export.meshes import encode_neutral_meshes
from depth_service.pipelines.appearance_captures import AppearancePipeline
from depth_service.pipelines.gallery_captures import VideoCapture, fit_photo_capture, fit_video_capture
from rilievo.errors import RilievoError
from rilievo.io.archives import write_npz
from rilievo.io.packs import DEFAULT_FACE_PACK, load_builtin_pack
from rilievo.schemas.faces import FitOptions
from rilievo.server.uploads import Upload
from signature_service.captures import read_capture
from signature_service.configuration import Configuration
from signature_service.matching.frames import reduce_frames
from signature_service.matching.memory import MemoryGallery
from testkit.clips import encode_video
from testkit.engines import get_shared_engine
from testkit.photos import encode_image
from testkit.requirements import SHARED
from training.context import TrainingContext
from training.london import FOLD_COUNT, fit_london_people
from training.signature_appearance import train_appearance_prior
from training.source_embeddings import ImageEmbedder
from training.source_images import Condition
from training.source_packs import ShapeTrainer
from training.source_people import build_vectors, read_london_groups

TARGET_FPIR, MIN_CHECK_RATE, GALLERY_COUNT, MIN_GROUP_SIZE = 0.01, 0.99, 20, 6
MIN_TPIR = {"appearance": 0.97, "shape": 0.6}
FRONT, TURNED = ("front",), ("left_3quarter", "right_3quarter")
# The directions of the neutral samples, and the kind and the directions of the smiling probes.
LONDON_TRIALS = {
    "frontal; frontal": (FRONT, "plain", FRONT),
    "frontal; turned": (FRONT, "plain", TURNED),
    "three poses; frontal": (FRONT + TURNED, "plain", FRONT),
    "three poses; turned": (FRONT + TURNED, "plain", TURNED),
    "frontal; 68 pixels wide": (FRONT, "small", FRONT),
    "frontal; blurred": (FRONT, "blurred", FRONT),
    "frontal; relit and degraded": (FRONT, "augmented", FRONT),
}
DEGRADATIONS = {
    "unchanged": lambda image: image,
    "blurred by 1.2 pixels": lambda image: image.filter(ImageFilter.GaussianBlur(1.2)),
    "grey, 70% of the size": lambda image: image.resize((158, 192), Image.Resampling.LANCZOS).convert("L"),
}
# Each clip of one person, with the length of its parts in frames.
CLIPS = {
    **{name: (f"grid/{name}.mpg", 25) for name in ("bbaf2n", "brbk7n", "lbax4n", "swiz3n")},
    "turning": ("intel/head-pose-face-detection-male.gif", 25),
    "signing": ("intel/thanks.mkv", 20),
}

main = click.Group(help=__doc__)
features_option = click.option("--features", default="appearance", type=click.Choice(list(MIN_TPIR)))


@dataclass
class Outcomes:
    """Whether each mated probe was identified, each non-mated one accepted, and each enrolment taken for a mismatch."""

    mated: list = field(default_factory=list)
    non_mated: list = field(default_factory=list)
    true_name: list = field(default_factory=list)
    wrong_name: list = field(default_factory=list)

    def add_searches(self, prior, samples, probes, size):
        """Search random galleries of `size` of the people in `samples`. Both map a person to a list of captures.

        A probe that is None was rejected. It counts as a miss if it is mated, and does not count otherwise.
        """
        rng, people = np.random.default_rng(size), [person for person in samples if samples[person]]
        owners = np.array([person for person in probes for probe in probes[person] if probe is not None])
        captures = [probe for person in probes for probe in probes[person] if probe is not None]
        galleries = (
            np.array(people)[:, None] if size == 1 else [rng.permutation(people)[:size] for _ in range(GALLERY_COUNT)]
        )
        for members in galleries:
            gallery = MemoryGallery([samples[person] for person in members], prior=prior)
            scores, is_mated = gallery.compute_scores(captures), np.isin(owners, members)
            is_accepted = scores.max(axis=1) > gallery.compute_threshold(TARGET_FPIR)
            self.mated += list((is_accepted & (members[scores.argmax(axis=1)] == owners))[is_mated])
            self.mated += [False for person in members for probe in probes.get(person, ()) if probe is None]
            self.non_mated += list(is_accepted[~is_mated])
            if size == 1 and samples is not probes:
                is_mismatch = find_mismatches(prior, samples[members[0]], captures)
                self.true_name += list(is_mismatch[is_mated])
                self.wrong_name += list(is_mismatch[~is_mated])
        return self


def find_mismatches(prior, samples, captures):
    """Return whether each of `captures` is rejected under the name of the person who has `samples`."""
    checker = MemoryGallery([samples], prior=prior.remove_norm_limit())
    return checker.compute_scores(captures)[:, 0] < checker.model.compute_mismatch_threshold()


def report_name_check(label, prior, samples):
    """Enrol each capture in `samples` under the name of each other capture, and yield the missed target."""
    owners, captures = zip(*((name, row) for name in samples for row in samples[name] if row is not None), strict=True)
    is_mismatch = np.array([find_mismatches(prior, [capture], captures) for capture in captures])
    is_mated = np.equal.outer(owners, owners)
    rejected, accepted = (
        is_mismatch[~is_mated].mean(),
        1 - is_mismatch[is_mated & ~np.eye(len(owners), dtype=bool)].mean(),
    )
    print(result := f"{label}: {rejected:.1%} of wrong names are rejected, and {accepted:.1%} of true ones accepted")
    if min(rejected, accepted) < MIN_CHECK_RATE:
        yield result


def report_outcomes(label, outcomes_by_size, min_tpir=0.0):
    """Print a row with the TPIR and the FPIR for each gallery size, and yield the missed targets.

    With a `min_tpir` of None, the mated probes are the samples themselves, so only the FPIR is printed.
    """
    cells = []
    for size, outcomes in outcomes_by_size.items():
        tpir, fpir = np.mean(outcomes.mated), np.mean(outcomes.non_mated)
        cells.append(f"{size}: " + ("" if min_tpir is None else f"{tpir:.3f} / ") + f"{100 * fpir:.2f}%")
        if fpir > TARGET_FPIR or (size == max(outcomes_by_size) and tpir < (min_tpir or 0)):
            yield f"{label}, galleries of {cells[-1]}"
    if min_tpir is not None and (single := outcomes_by_size.get(1)):
        cells.append(f"mismatch: true {np.mean(single.true_name):.3f}, wrong {np.mean(single.wrong_name):.3f}")
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def select_london_vectors(captures, kind, expression, directions, *, session=0, pad_rejected=False):
    """Return the vectors of the matching captures. With `pad_rejected`, None stands for each that is missing."""
    conditions = [Condition(kind, expression, direction, session=session) for direction in directions]
    vectors = [build_vectors(capture) for capture in captures if capture.condition in conditions]
    return vectors + [None] * (len(directions) - len(vectors)) * pad_rejected


def iter_session_trials(captures):
    """Yield the samples and the probes of each simulated session in `captures`, which maps names to captures."""
    conditions = {capture.condition for person in captures.values() for capture in person}
    for session in sorted({condition.session for condition in conditions if condition.kind == "session"}):
        select = partial(select_london_vectors, kind="session", directions=FRONT, session=session)
        yield (
            {name: select(person, expression="neutral") for name, person in captures.items()},
            {name: select(person, expression="smiling", pad_rejected=True) for name, person in captures.items()},
        )


@main.command("london")
@features_option
@click.option(
    "--fold",
    "folds",
    type=int,
    multiple=True,
    default=range(FOLD_COUNT),
    help="Folds 3 and 4 were not used for tuning.",
)
def evaluate_london(features, folds):
    """Search for the people of each fold, with packs that were trained on the other folds.

    A fold has 14 or 15 people, so a gallery of 48 also contains people of the other folds, who are never probes.
    """
    context, results = TrainingContext(), defaultdict(lambda: defaultdict(Outcomes))
    people, groups = fit_london_people(context), read_london_groups(context)
    trainer = ShapeTrainer(context, load_builtin_pack(DEFAULT_FACE_PACK)) if features == "shape" else None
    for fold in folds:
        if trainer:
            prior = trainer.train_prior("image", fold)
            captures = {person.name: trainer.load_london_captures(person, fold) for person in people}
        else:
            training_people = [person for person in people if person.fold != fold]
            prior, embedder = train_appearance_prior(context, training_people), ImageEmbedder(context)
            captures = {person.name: embedder.embed_london_person(person) for person in people}
        held_out = [person.name for person in people if person.fold == fold]
        for samples, probes in iter_session_trials({name: captures[name] for name in held_out}):
            for size in (1, 2, 10):
                results["frontal; frontal, in one simulated session"][size].add_searches(prior, samples, probes, size)
        for trial, (sample_directions, kind, directions) in LONDON_TRIALS.items():
            samples = {
                name: select_london_vectors(captures[name], "plain", "neutral", sample_directions) for name in captures
            }
            probes = {
                name: select_london_vectors(captures[name], kind, "smiling", directions, pad_rejected=True)
                for name in held_out
            }
            for size in (1, 2, 10):
                results[trial][size].add_searches(prior, {name: samples[name] for name in held_out}, probes, size)
            results[trial][48].add_searches(prior, samples, probes, 48)
            for group in {groups[name] for name in held_out} if trial == "frontal; frontal" else ():
                group_probes = {name: probes[name] for name in held_out if groups[name] == group}
                group_samples = {name: samples[name] for name in samples if groups[name] == group}
                for size in (size for size in (1, 2, 10) if size < len(group_samples)):
                    results["within one sex and ethnicity"][size].add_searches(prior, group_samples, group_probes, size)
    min_tpirs = dict.fromkeys(list(LONDON_TRIALS)[:4], MIN_TPIR[features])
    report_failures(
        [miss for trial in results for miss in report_outcomes(trial, results[trial], min_tpirs.get(trial, 0))]
    )


class CaptureReader:
    """Converts photos and videos as the services do. `prior` is the built-in one for the latest capture."""

    def __init__(self, features):
        self._engine, self._features, self.prior = get_shared_engine(), features, None

    def read_vectors(self, data, source="image", *, is_probe=False):
        """Return the stored form of the image or video file `data`, or None if a gallery rejects it."""
        with suppress(RilievoError):
            capture = read_capture([Upload("sequence", "", self._convert_file(data, source, is_probe))])
            pin = Configuration(requested_features=None).resolve_pin(capture)
            self.prior = pin.find_prior()
            return reduce_frames(pin.compute_vectors(capture))
        return None

    def _convert_file(self, data, source, is_probe):
        photos, options = self._engine.default, FitOptions(face=0)
        video = VideoCapture(self._engine, [("", data)], options, None) if source == "video" else None
        if self._features == "shape":
            return encode_neutral_meshes(
                fit_video_capture(video) if video else fit_photo_capture(photos, [data], options)
            )
        pipeline = AppearancePipeline(photos, self._engine.builtin_embedder.require(), is_probe)
        return write_npz(pipeline.embed_video(video) if video else pipeline.embed_photos([data], options))


def search_galleries(prior, samples, probes, sizes):
    """Return the outcomes for each of `sizes` that leaves a person out of the gallery."""
    samples = {person: [capture for capture in samples[person] if capture is not None] for person in samples}
    person_count = sum(map(bool, samples.values()))
    return {size: Outcomes().add_searches(prior, samples, probes, size) for size in sizes if size < person_count}


@main.command("unseen")
@features_option
def evaluate_unseen_people(features):
    """Search for people on whom no pack was trained."""
    reader, failures, directory = CaptureReader(features), [], SHARED / "data/photos/congress"

    def read_orl_photos(numbers, *, is_probe):
        return {
            person.name: [reader.read_vectors((person / f"{n}.png").read_bytes(), is_probe=is_probe) for n in numbers]
            for person in sorted(SHARED.glob("data/orl/s*"))
        }

    samples, probes = read_orl_photos(range(1, 11), is_probe=False), read_orl_photos(range(6, 11), is_probe=True)
    failures += report_name_check("ORL", reader.prior, samples)
    for count in (1, 3):
        subset = {person: samples[person][:count] for person in samples}
        outcomes = search_galleries(reader.prior, subset, probes, (1, 2, 13))
        failures += report_outcomes(f"ORL, {count} of each person", outcomes, MIN_TPIR[features])
    with (directory / "people.csv").open() as file:
        groups = {row["id"]: f"{row['ethnicity']} {row['gender']}" for row in csv.DictReader(file)}
    for name, degrade in DEGRADATIONS.items():
        images = {person: degrade(Image.open(directory / f"{person}.jpg").convert("RGB")) for person in groups}
        captures = {person: [reader.read_vectors(encode_image(image))] for person, image in images.items()}
        outcomes = search_galleries(reader.prior, captures, captures, (1, 2, 10, 100))
        failures += report_outcomes(f"Congress, {name}", outcomes, None)
        for group in sorted(set(groups.values())) if name == "unchanged" else ():
            members = {person: captures[person] for person in groups if groups[person] == group}
            if len(members) >= MIN_GROUP_SIZE:
                outcomes = search_galleries(reader.prior, members, members, (1, 2, 10))
                failures += report_outcomes(f"Congress, {len(members)} {group}", outcomes, None)
    report_failures(failures)


@main.command("clips")
@features_option
def evaluate_clips(features):
    """Enrol the first part of each real video, and search for its next two parts."""
    reader, parts = CaptureReader(features), {}
    for person, (path, length) in CLIPS.items():
        with av.open(SHARED / "data/videos" / path) as container:
            frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        starts = np.linspace(0, len(frames) - length, 3).astype(int)
        parts[person] = [reader.read_vectors(encode_video(frames[start : start + length]), "video") for start in starts]
    print(f"rejected parts: {sum(part is None for person in parts for part in parts[person])} of {3 * len(parts)}")
    samples, probes = ({person: parts[person][part] for person in parts} for part in (slice(1), slice(1, None)))
    report_failures(list(report_outcomes("real clips", search_galleries(reader.prior, samples, probes, (1, 2, 4)))))


if __name__ == "__main__":
    main()
