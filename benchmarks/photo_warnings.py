"""The false-alarm and detection rates of the warnings about photos, and the photos that galleries reject.

python -m benchmarks.photo_warnings [real] [degraded] [occluded] [child] [not_human]

Each London person is fitted by the pack trained without their fold, as in `benchmarks.shape_error`. All packs
share one content network, for which only the last fold is held out.
The section `not_human` needs Debian's `tuxpaint-stamps-default` and `gcompris-qt-data`, which training does not use.
"""

import csv
import io
import re
from collections import Counter, defaultdict
from functools import cache, partial
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from benchmarks.harness import run_sections
from benchmarks.shape_error import EXPRESSIONS, FOLD_BY_PERSON, LONDON, PEOPLE, THREE_VIEWS, build_pipeline
from depth_service.quality.child import measure_proportions
from depth_service.quality.photos import find_appearance_issue, find_gallery_issue
from rilievo.errors import BadFitError, NoFaceError
from rilievo.schemas.faces import FitOptions
from testkit import altered_faces
from testkit.degraded_photos import DEGRADATIONS
from testkit.photos import encode_image
from testkit.requirements import SHARED
from testkit.tracking_clips import read_video_frames
from training.london import FOLD_COUNT

STAMPS, GCOMPRIS = Path("/usr/share/tuxpaint/stamps"), Path("/usr/share/gcompris-qt/rcc")
CHEEK_LANDMARKS = [50, 101, 205, 280, 330, 425]
# By the CIE L* of the cheeks as photographed, so the exposure also affects the group.
TONES = {"dark": 50, "medium": 65, "light": 101}
MASK_COLOURS = {"white": (238, 238, 240), "blue": (150, 195, 225), "black": (30, 30, 34)}
# Left, top, right and bottom, as fractions of a photo. Some of them are close-ups of the animal's face.
ANIMAL_CROPS = (0, 0, 1, 1), (0.25, 0, 0.75, 0.7), (0, 0, 0.6, 0.8), (0.4, 0, 1, 0.8), (0.2, 0.2, 0.8, 1)
CONTENT_CODES = {"occluded", "not_human"}
HELD_OUT_PEOPLE = [person for person in PEOPLE if FOLD_BY_PERSON[person] == FOLD_COUNT - 1]
FAILURES = {"no_face", "bad_fit"}
MAX_FALSE_ALARM_RATE, MIN_DETECTION_RATE = 0.04, 0.7


def assess_photo(pixels, person=None):
    """Return a set of the warning codes, the error or the gallery rejections of a photo, and its `Landmarks`."""
    pipeline, options = build_pipeline(FOLD_BY_PERSON.get(person), "guided", None), FitOptions(face=0)
    try:
        capture = pipeline.detect([encode_image(Image.fromarray(pixels))], options, count_faces=False)
        quality = pipeline.fit(capture, options)[1]
    except (NoFaceError, BadFitError) as error:
        return {error.code}, None
    observation, rules = capture.observations[0], {"shape": find_gallery_issue, "appearance": find_appearance_issue}
    rejections = [f"rejected by {name}" for name, find_issue in rules.items() if find_issue(observation, quality)]
    return {*quality.codes, *rejections}, observation.landmarks


def read_pixels(path, reduction=1):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").reduce(reduction))


def sample_frames(pattern):
    """Return every fifth frame of each video that matches `pattern`."""
    return [frame for path in sorted(SHARED.glob(f"data/videos/{pattern}")) for frame in read_video_frames(path)[::5]]


def classify_tone(pixels, face):
    columns, rows = face.points[CHEEK_LANDMARKS, :2].astype(int).clip(0, np.array(pixels.shape[1::-1]) - 1).T
    lightness = np.median(cv2.cvtColor(pixels[None, rows, columns], cv2.COLOR_RGB2Lab)[..., 0]) / 2.55
    return next(tone for tone, upper_bound in TONES.items() if lightness < upper_bound)


@cache
def load_frontal_photo(person, expression):
    """Return a London photo at 450 pixels, its landmarks and the person's skin tone."""
    photo = read_pixels(LONDON / person / f"{expression}_front.jpg", 3)
    face = assess_photo(photo, person)[1]
    return (
        photo,
        face,
        classify_tone(photo, face) if expression == "neutral" else load_frontal_photo(person, "neutral")[2],
    )


def report_outcomes(label, outcomes, tones=(), codes=None):
    """Print how many of the sets `outcomes` have each code, also by their `tones`. Return the rate of each code."""
    counts = Counter(code for outcome in outcomes for code in outcome if codes is None or code in {*codes, *FAILURES})
    cells = []
    for code, count in sorted(counts.items()):
        by_tone = Counter(tone for tone, outcome in zip(tones, outcomes, strict=False) if code in outcome)
        cells.append(f"{code} {count}" + (f" ({'/'.join(str(by_tone[tone]) for tone in TONES)})" if tones else ""))
    sizes = f" ({', '.join(f'{list(tones).count(tone)} {tone}' for tone in TONES)})" if tones else ""
    print(f"{label}, {len(outcomes)}{sizes}: {', '.join(cells) or 'none'}", flush=True)
    return defaultdict(float, {code: count / len(outcomes) for code, count in counts.items()})


def find_false_alarms(label, rates):
    codes = (code for code in ("occluded", "not_human", "child") if rates[code] > MAX_FALSE_ALARM_RATE)
    return [
        f"{label}: {code} has {rates[code]:.1%} false alarms; the maximum is {MAX_FALSE_ALARM_RATE:.0%}"
        for code in codes
    ]


def find_misses(label, rate):
    return [f"{label}: {rate:.0%} are detected; the minimum is {MIN_DETECTION_RATE:.0%}"] * (rate < MIN_DETECTION_RATE)


def measure_real_photos():
    """All are unoccluded adults, so each warning is a false alarm. Only London was used to choose thresholds."""
    cases = list(product(PEOPLE, EXPRESSIONS, THREE_VIEWS))
    outcomes = [
        assess_photo(read_pixels(LONDON / name / f"{expression}_{view}.jpg", 2), name)[0]
        for name, expression, view in cases
    ]
    tones = [load_frontal_photo(name, "neutral")[2] for name, *_ in cases]
    report_outcomes("London, without the content network's codes", [codes - CONTENT_CODES for codes in outcomes], tones)
    rows = [index for index, (name, *_) in enumerate(cases) if name in HELD_OUT_PEOPLE]
    rates = report_outcomes("London, held out", [outcomes[row] for row in rows], [tones[row] for row in rows])
    yield from find_false_alarms("London", rates)
    with (SHARED / "data/photos/congress/people.csv").open() as file:
        ethnicities = {row["id"]: row["ethnicity"] for row in csv.DictReader(file)}
    datasets = {
        "Congress": [read_pixels(SHARED / f"data/photos/congress/{name}.jpg") for name in ethnicities],
        "ORL": list(map(read_pixels, sorted(SHARED.glob("data/orl/*/*.png")))),
        "GRID": sample_frames("grid/*"),
        "Intel": sample_frames("intel/*.*"),
    }
    for label, photos in datasets.items():
        outcomes, faces = zip(*map(assess_photo, photos), strict=True)
        tones = [face and classify_tone(photo, face) for photo, face in zip(photos, faces, strict=True)]
        yield from find_false_alarms(label, report_outcomes(label, outcomes, tones))
        for group in sorted(set(ethnicities.values())) if label == "Congress" else ():
            members = zip(outcomes, ethnicities.values(), strict=True)
            report_outcomes(f"  {group}", [outcome for outcome, ethnicity in members if ethnicity == group])


def assess_altered_photos(label, alter, codes=None, people=HELD_OUT_PEOPLE):
    """Report the outcomes of the frontal photos of `people` after `alter(pixels, face)`."""
    cases = [(person, *load_frontal_photo(person, expression)) for person, expression in product(people, EXPRESSIONS)]
    outcomes = [assess_photo(alter(photo, face), person)[0] for person, photo, face, _ in cases]
    return report_outcomes(label, outcomes, [tone for *_, tone in cases], codes)


def measure_degraded_photos():
    rng = np.random.default_rng(0)
    alterations = {
        name: lambda photo, _, degrade=degrade: degrade(photo, rng) for name, degrade in DEGRADATIONS.items()
    }
    alterations["overexposed"] = altered_faces.overexpose_face
    alterations["grey"] = lambda photo, _: cv2.cvtColor(cv2.cvtColor(photo, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    for label, alter in alterations.items():
        yield from find_false_alarms(label, assess_altered_photos(label, alter))


def extract_hand():
    """Return a real hand from a video frame as RGBA, segmented by its colour."""
    pixels = read_video_frames(SHARED / "data/videos/intel/thanks.mkv")[26][140:215, 245:325]
    is_skin = pixels[..., 0].astype(int) - pixels[..., 1] > 12
    return np.dstack([pixels, cv2.medianBlur(255 * is_skin.astype(np.uint8), 3)])


def measure_occluders():
    alterations = {
        f"{name} mask": partial(altered_faces.add_mask, colour=colour) for name, colour in MASK_COLOURS.items()
    }
    alterations["patterned mask"] = partial(altered_faces.add_mask, colour=(150, 40, 60), is_patterned=True)
    alterations["sunglasses"] = altered_faces.add_sunglasses
    alterations["photo of a hand"] = partial(altered_faces.add_cutout, cutout=extract_hand())
    for label, alter in alterations.items():
        yield from find_misses(label, assess_altered_photos(label, alter, ["occluded", "not_human"])["occluded"])


def measure_children():
    """Print the constants of `quality.child` from the even-indexed people, then the detection rate on the others."""
    photos = [
        read_pixels(LONDON / name / f"{expression}_front.jpg", 2)
        for name, expression in product(PEOPLE[::2], EXPRESSIONS)
    ]
    adults = [assess_photo(photo)[1] for photo in photos]
    children = [assess_photo(altered_faces.warp_to_child(*pair))[1] for pair in zip(photos, adults, strict=True)]
    adults += [assess_photo(cv2.resize(photo, (190, 190), interpolation=cv2.INTER_AREA))[1] for photo in photos]
    adult_logs, child_logs = (np.log(list(map(measure_proportions, faces))) for faces in (adults, children))
    weights = np.linalg.solve(np.cov(adult_logs.T), child_logs.mean(axis=0) - adult_logs.mean(axis=0))
    weights /= (adult_logs @ weights).std()
    print("ADULT_RATIOS", np.exp(adult_logs.mean(axis=0)).round(4), "WEIGHTS", weights.round(1))
    rates = assess_altered_photos("warped to age three", altered_faces.warp_to_child, people=PEOPLE[1::2])
    return find_misses("children", rates["child"])


def read_gcompris_images(name):
    """Return the WebP images that are stored in one of GCompris's Qt resource files."""
    data = (GCOMPRIS / f"{name}.rcc").read_bytes()
    spans = (
        (match.start(), 8 + int.from_bytes(match[1], "little")) for match in re.finditer(rb"RIFF(....)WEBP", data, re.S)
    )
    return [Image.open(io.BytesIO(data[start : start + length])) for start, length in spans]


def flatten_image(image):
    """Return `image` at 400 pixels or less, on white."""
    image = image.convert("RGBA")
    image.thumbnail((400, 400))
    return np.asarray(Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB"))


def list_views(image):
    """Return each of `ANIMAL_CROPS` of `image`, and its mirror image at 60% of the resolution."""
    crops = [image.crop(np.multiply(image.size * 2, box).round().tolist()) for box in ANIMAL_CROPS]
    return crops + [ImageOps.contain(ImageOps.mirror(crop), (240, 240)) for crop in crops]


def measure_non_human_faces():
    """Most images have no face that can be detected, so the rate is relative to those that get a mesh."""
    stamp_paths = (
        path
        for name in ("animals", "cartoon", "seasonal", "symbols/faces")
        for path in sorted((STAMPS / name).rglob("*.png"))
    )
    animals = [
        image
        for name in ("erase", "explore_farm_animals", "explore_world_animals")
        for image in read_gcompris_images(name)
    ]
    datasets = {
        "Tux Paint stamps": [Image.open(path) for path in stamp_paths if "mirror" not in path.name],
        "GCompris animal photos": [view for image in animals for view in list_views(image)],
    }
    for label, images in datasets.items():
        outcomes = [assess_photo(flatten_image(image))[0] for image in images]
        fitted = [outcome or {"no warning"} for outcome in outcomes if not outcome & FAILURES]
        yield from find_misses(label, report_outcomes(f"{label}: of {len(images)}, fitted", fitted)["not_human"])


SECTIONS = {
    "real": measure_real_photos,
    "degraded": measure_degraded_photos,
    "occluded": measure_occluders,
    "child": measure_children,
    "not_human": measure_non_human_faces,
}

if __name__ == "__main__":
    run_sections(SECTIONS)
