"""Measures `face=all` on crowds that are composed from real portraits. No real group photo is available.

Usage: python -m benchmarks.group_photos [crowds] [masks] [camera] [speed] [limits]

The portraits are the odd-indexed London people and the Congress photos. Thresholds were chosen on the other people.
"""

import io
import uuid
from collections import Counter
from functools import cache, partial
from itertools import cycle
from statistics import median

import cv2
import numpy as np
from PIL import Image

from benchmarks.harness import read_memory_mb, run_sections, run_temporary_server, time_call
from depth_service.pipelines.groups import Group, reconstruct_group
from rilievo.schemas.faces import MAX_FACES, FitOptions
from testkit.altered_faces import add_mask
from testkit.crowds import Cutout, compose_group, match_placements, scatter_faces
from testkit.engines import get_shared_engine
from testkit.fits import read_london_photos
from testkit.photos import encode_image
from testkit.requirements import get_shared_path
from testkit.server_calls import create_gallery

IMAGE_SIZE, CROWD_COUNT, FACE_COUNT, MIN_FACE_PX = (4000, 3000), 12, 50, 40
FIRST_SEED = 1200  # the search was developed on crowds with other seeds
LONDON_VIEWS = ("front", "left_3quarter", "front", "right_3quarter")
MASKED_CROWD_COUNT, MASKED_FACE_COUNT, MIN_MASKED_RECALL = 6, 30, 0.8
BLUE = 150, 195, 225
MASKS = ((238, 238, 240), False), ((30, 30, 34), False), (BLUE, False), ((150, 40, 60), True), (BLUE, False)
BACKGROUNDS = ("waterfall", "lobby", "clutter", "city", "forest", "warehouse")


@cache
def load_cutouts(london_people=range(1, 72, 2), with_congress=True):
    photos = [
        read_london_photos(person, LONDON_VIEWS[(index + shift) % 4], expression=expression)[0]
        for index, person in enumerate(london_people)
        for shift, expression in enumerate(("neutral", "smiling"))
    ]
    paths = sorted(get_shared_path("data/photos/congress").glob("*.jpg")) if with_congress else []
    return [Cutout.from_photo(photo) for photo in [*photos, *(path.read_bytes() for path in paths)]]


def make_background(name, size, rng):
    """Return (H, W, 3) pixels without people: a photo, random strokes, or a tiled environment map."""
    if name == "waterfall":
        return cv2.resize(np.asarray(Image.open(get_shared_path("data/formats/exif-orientation/Portrait_1.jpg"))), size)
    if name == "clutter":
        pixels = np.zeros((*size[::-1], 3), np.uint8)
        for start, end in rng.integers(size, size=(20_000, 1, 2)) + rng.integers(-90, 90, (20_000, 2, 2)):
            cv2.line(pixels, start, end, rng.integers(256, size=3).tolist(), int(rng.integers(1, 30)))
        return pixels
    radiance = cv2.imread(str(get_shared_path(f"data/envmaps/{name}.hdr")), cv2.IMREAD_UNCHANGED)[..., ::-1]
    pixels = (255 * (radiance / (radiance + np.median(radiance))) ** 0.7).astype(np.uint8)
    return cv2.resize(np.tile(pixels, (4, 3, 1)), size, interpolation=cv2.INTER_CUBIC)


def compose_crowd(seed, cutouts, face_count=FACE_COUNT, focal_px=None, size=IMAGE_SIZE, min_face_px=MIN_FACE_PX):
    """Return a JPEG and its placements. A fifth of the faces have the minimum size, and the others up to 8 times it."""
    rng = np.random.default_rng(seed)
    max_ratio, small_count = (8, 3, 5, 1.5)[seed % 4], face_count // 5
    sizes_px = min_face_px * max_ratio ** np.r_[np.zeros(small_count), rng.random(face_count - small_count)]
    placements = scatter_faces(rng, size, sizes_px)
    chosen = [cutouts[index] for index in rng.choice(len(cutouts), face_count, replace=face_count > len(cutouts))]
    return compose_group(make_background(BACKGROUNDS[seed % 6], size, rng), chosen, placements, focal_px), placements


def find_face_centres(pipeline, photo, face):
    """Return the centre of each face that the option `face` selects, as a box without area."""
    if face == "all":
        observations = Group.detect(pipeline, [photo], FitOptions()).observations
    else:
        observations = pipeline.detect([photo], FitOptions(face=face), count_faces=False).observations
    return [
        (*seen.to_photo_points(np.array([(seen.features.region.x, seen.features.region.y)]))[0],) * 2
        for seen in observations
    ]


def measure_crowds():
    """Count missed, false and duplicate faces, and the indices that select another face than in face=all."""
    pipeline, totals = get_shared_engine().default, Counter()
    for index in range(CROWD_COUNT):
        photo, placements = compose_crowd(FIRST_SEED + index, load_cutouts())
        matches = match_placements(find_face_centres(pipeline, photo, "all"), placements)
        found, false_count = set(matches) - {None}, matches.count(None)
        totals.update(faces=FACE_COUNT, missed=FACE_COUNT - len(found), false=false_count)
        totals.update(duplicate=len(matches) - false_count - len(found))
        for face in (None, 0, 1 + index * 3):
            is_same = match_placements(find_face_centres(pipeline, photo, face), placements) == [matches[face or 0]]
            totals["other default face" if face is None else "other index"] += not is_same
    print(dict(totals))
    yield from (
        f"{totals[name]} {name}"
        for name in ("missed", "false", "duplicate", "other index", "other default face")
        if totals[name]
    )


def measure_masks():
    """Count the faces that are found in crowds whose people all wear a painted mask."""
    masks = [partial(add_mask, colour=colour, is_patterned=is_patterned) for colour, is_patterned in MASKS]
    photos = (read_london_photos(person, LONDON_VIEWS[person // 2 % 4])[0] for person in range(1, 72, 2))
    cutouts = [Cutout.from_photo(photo, alter=mask) for photo, mask in zip(photos, cycle(masks))]
    pipeline, totals = get_shared_engine().default, Counter()
    for index in range(MASKED_CROWD_COUNT):
        photo, placements = compose_crowd(FIRST_SEED + index, cutouts, MASKED_FACE_COUNT)
        matches = match_placements(find_face_centres(pipeline, photo, "all"), placements)
        totals.update(faces=MASKED_FACE_COUNT, found=len(set(matches) - {None}), false=matches.count(None))
    print(dict(totals))
    if totals["found"] < MIN_MASKED_RECALL * totals["faces"]:
        yield f"{totals['found']} of {totals['faces']} masked faces were found"


def measure_camera():
    """Fit ten faces as a pinhole camera sees them, and compare their relative positions and the focal length."""
    pipeline, size = get_shared_engine().default, (1200, 900)
    for ratio in (0.5, 0.75, 1.2):
        focal_ratios, errors = [], {"estimated": [], "given": []}
        for seed in range(3):
            rng, cutouts = np.random.default_rng(seed), load_cutouts()
            placements = scatter_faces(rng, size, rng.uniform(55, 120, 10), max_roll_degrees=15)
            chosen = [cutouts[index] for index in rng.choice(len(cutouts), len(placements), replace=False)]
            photo = compose_group(np.full((*size[::-1], 3), 140, np.uint8), chosen, placements, ratio * size[0])
            for name, focal_px in (("given", ratio * size[0]), ("estimated", None)):
                group, _ = reconstruct_group(pipeline, [photo], FitOptions(focal_px=focal_px), texture=False)
                views = [face.views[0] for face in group.results.values()]
                matches = match_placements([view.box for view in views], placements)
                # Every face is placed as if it had the same size, so its true distance is proportional to 1 / size_px.
                ratios = np.log(
                    [
                        np.linalg.norm(v.pose.translation) * placements[i].size_px
                        for v, i in zip(views, matches, strict=True)
                    ]
                )
                errors[name] += list(ratios - ratios.mean())
            focal_ratios.append(round(views[0].camera.focal_px / size[0], 2))
        summary = ", ".join(f"{name} {np.std(values):.1%}" for name, values in errors.items())
        print(f"focal length {ratio} of the width: estimates {focal_ratios}; RMS error of relative distance: {summary}")


def measure_speed():
    """Time each route over HTTP for 1 and for 50 faces at 12 megapixels, against a request for that 1 face alone."""
    photos = [compose_crowd(1, load_cutouts(), count, min_face_px=px)[0] for count, px in ((1, 300), (FACE_COUNT, 40))]
    portrait = encode_image(Image.open(io.BytesIO(*read_london_photos(1, "front"))).resize((640, 640)))
    with run_temporary_server() as (_, api):
        gallery = f"galleries/{create_gallery(api, features='appearance')}"
        api.post(f"/v1/{gallery}/identities/ada/samples", content=portrait).raise_for_status()

        def time_request(route, photo, **params):
            def post_photo():  # the suffix defeats the cache
                api.post(f"/v1/{route}", params=params, content=photo + uuid.uuid4().bytes).raise_for_status()

            return 1000 * median(time_call(post_photo)[1] for _ in range(3))

        for route in ("mesh", "faces", "depth", f"{gallery}/identify"):
            one_ms, crowd_ms = (time_request(route, photo, face="all") for photo in photos)
            further_ms = (crowd_ms - one_ms) / (FACE_COUNT - 1)
            own_ms = [time_request(route, photo) for photo in (photos[0], portrait)]
            print(f"{route.split('/')[-1]}: 1 face {one_ms:.0f} ms, {FACE_COUNT} faces {crowd_ms:.0f} ms,", end=" ")
            print(f"each further face {further_ms:.1f} ms; alone {own_ms[0]:.0f} ms, at 640 px {own_ms[1]:.1f} ms")
            if further_ms >= own_ms[0]:
                yield f"a further face takes {further_ms:.1f} ms on {route}, and a photo {own_ms[0]:.1f} ms"


def measure_limits():
    """Time the largest crowd that is accepted, and one with three times as many faces."""
    with run_temporary_server() as (server, api):
        for count in (MAX_FACES, 3 * MAX_FACES):
            photo = compose_crowd(3, load_cutouts(), count, min_face_px=50)[0]
            response, seconds = time_call(api.post, "/v1/mesh?face=all", content=photo)
            print(f"{count} faces: status {response.status_code} in {seconds:.1f} s, {len(response.content) >> 20} MB")
        print(f"peak memory {read_memory_mb(server, 'VmHWM')} MB")


if __name__ == "__main__":
    sections = {"crowds": measure_crowds, "masks": measure_masks, "camera": measure_camera}
    run_sections(sections | {"speed": measure_speed, "limits": measure_limits})
