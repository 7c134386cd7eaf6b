"""python -m tests.upgrade.write_fixtures CHECKOUT: records `fixtures/` from a checkout of the release 8b8c3cf.

The fixtures are committed because that code needs the dependency versions of its time. All captures are synthetic:
the images and videos are warps of rilievo/sample.jpg.
"""

import gzip
import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import redis
from PIL import Image

from testkit.clips import encode_video
from testkit.postgres import create_database, run_postgres
from testkit.redis import run_redis
from tests.upgrade import scenario
from tests.upgrade.inputs import FIXTURES, ROOT, get_capture_path, load_capture, write_zip
from tests.upgrade.scenario import IMPOSTOR_INDEX, NAMES, PROBE_INDEX
from tests.upgrade.servers import restore_pack_copy, run_python, start_server, strip_pack_copy, write_secrets

IMAGE_SIZE = 384
WARP_SEEDS = {0: 4, 1: 7, IMPOSTOR_INDEX: 3}  # some other seeds give proportions that galleries reject
JOB_TTL_S = 100 * 365 * 86_400  # finished jobs must not expire inside the fixtures
QUEUE_JOBS = """
import json, os, sys
from rilievo_cli.local import Local
with Local(os.environ["RILIEVO_DATA_DIR"], run_jobs=False) as client:
    jobs = json.loads(sys.argv[1])
    print(json.dumps({name: client.submit_job(**options).id for name, options in jobs.items()}))
"""


def render_frame(person_index, roll_degrees):
    """Return the sample image, (IMAGE_SIZE, IMAGE_SIZE, 3), under a smooth warp that differs for each person."""
    with Image.open(ROOT / "rilievo" / "sample.jpg") as sample:
        pixels = np.asarray(sample.resize((IMAGE_SIZE, IMAGE_SIZE), Image.LANCZOS))
    offsets_px = np.random.RandomState(WARP_SEEDS[person_index]).normal(scale=4, size=(7, 7, 2)).astype(np.float32)
    offsets_px = (offsets_px + offsets_px[:, ::-1] * np.float32([-1, 1])) / 2**0.5
    grid = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE][::-1].transpose(1, 2, 0).astype(np.float32)
    grid = grid + cv2.resize(offsets_px, (IMAGE_SIZE, IMAGE_SIZE), interpolation=cv2.INTER_CUBIC)
    warped = cv2.remap(pixels, grid, None, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REPLICATE)
    return np.asarray(Image.fromarray(warped).rotate(roll_degrees, Image.BICUBIC))


def write_captures():
    for person_index, capture_index in ((0, 0), (1, 0), (0, PROBE_INDEX), (IMPOSTOR_INDEX, PROBE_INDEX)):
        frames = [render_frame(person_index, 4 * capture_index + index / 2) for index in range(4)]
        Image.fromarray(frames[0]).save(get_capture_path("image", person_index, capture_index), quality=85)
        if person_index != 1:
            get_capture_path("video", person_index, capture_index).write_bytes(encode_video(frames, crf="24"))


def create_gallery(api, gallery, spec, **params):
    api.put(f"/v1/galleries/{gallery}").raise_for_status()
    for person_index, capture_index in np.ndindex(spec.person_count, spec.sample_count):
        path = f"{gallery}/identities/{NAMES[person_index]}/samples"
        scenario.post_capture(api, path, spec, person_index, capture_index, **params)


def populate_server(api):
    """Create the galleries and the finished jobs, and return the jobs' ids."""
    for gallery, spec in scenario.GALLERIES.items():
        create_gallery(api, gallery, spec)
    create_gallery(api, "queued-job", scenario.GallerySpec("image", 1))
    api.put("/v1/galleries/finished-job").raise_for_status()
    archive = write_zip({f"{NAMES[index]}.jpg": load_capture("image", index, 0) for index in range(2)})
    job_ids = {}
    for params in ({"kind": "enrol", "gallery": "finished-job"}, {"kind": "depth"}):
        job_id = api.post("/v1/jobs", params=params, files={"input": archive}).raise_for_status().json()["id"]
        scenario.query_job(api, job_id)
        job_ids[f"finished {params['kind']}"] = job_id
    return job_ids


def submit_queued_jobs(release, directory, settings):
    image_path = shutil.copy(get_capture_path("image", 1, 0), str(directory / f"{NAMES[1]}.jpg"))
    mesh = {"kind": "mesh", "files": image_path, "format": "npz"}
    jobs = {
        "enrol": {"kind": "enrol", "files": image_path, "gallery": "queued-job"},
        "mesh": mesh,
        "mesh face-1": mesh | {"model": "face-1"},
        "mesh face-1 jdl": mesh | {"model": "face-1", "method": "jdl"},
        "mesh cdl-1": mesh | {"model": "cdl-1"},
        "sequence": {"kind": "sequence", "files": str(get_capture_path("video", 0, 0)), "format": "npz"},
    }
    return json.loads(run_python(release, "-c", QUEUE_JOBS, json.dumps(jobs), **settings))


def write_exports(api):
    """Export each gallery, and return the decisions of the one that pins an uploaded pack."""
    scenario.upload_face_pack(api)
    create_gallery(api, "uploaded", scenario.UPLOADED_PACK_GALLERY, model="uploaded")
    for gallery in (*scenario.GALLERIES, "uploaded"):
        response = api.get(f"/v1/galleries/{gallery}/export", headers={"X-Passphrase": scenario.PASSPHRASE})
        (FIXTURES / f"{gallery}.backup").write_bytes(response.raise_for_status().content)
    return scenario.query_gallery(api, "uploaded", scenario.UPLOADED_PACK_GALLERY)


def record_sqlite(release, directory):
    settings = {"data_dir": directory / "sqlite", "job_ttl_s": JOB_TTL_S}
    data_directory = settings["data_dir"]
    write_secrets(data_directory)
    with start_server(release, **settings) as api:
        job_ids = populate_server(api)
    job_ids |= submit_queued_jobs(release, directory, settings)
    strip_pack_copy(data_dir=data_directory)
    with closing(sqlite3.connect(data_directory / "gateway.db")) as connection:
        connection.execute("VACUUM")
    shutil.make_archive(FIXTURES / "data_directory", "gztar", data_directory)
    restore_pack_copy(data_dir=data_directory)
    with start_server(release, **settings) as api:
        recorded = {"job_ids": job_ids, "results": scenario.query_stored_data(api, job_ids)}
        recorded["mesh_probes"] = {gallery: scenario.query_with_mesh(api, gallery) for gallery in scenario.GALLERIES}
        return recorded | {"uploaded": write_exports(api)}


def record_postgres(release, directory):
    with run_postgres() as server_url, run_redis(directory) as (redis_url, _), redis.from_url(redis_url) as cache:
        database = {"data_dir": directory / "postgres", "database_url": create_database(server_url)}
        settings = database | {"redis_url": redis_url, "job_ttl_s": JOB_TTL_S}
        write_secrets(settings["data_dir"])
        with start_server(release, **settings) as api:
            job_ids = populate_server(api)
            face = api.post("/v1/faces", files={"image": load_capture("image", 0, PROBE_INDEX)}).json()
            decision = api.post("/v1/galleries/image-one/identify", params={"face_id": face["id"]}).json()
        (cache_key,) = cache.keys(f"*face:*:{face['id']}")
        (FIXTURES / "cached_face.bin").write_bytes(cache.get(cache_key))
        job_ids |= submit_queued_jobs(release, directory, settings)
        strip_pack_copy(**database)
        dump = subprocess.run(["pg_dump", "--no-owner", database["database_url"]], check=True, capture_output=True)
        (FIXTURES / "postgres.sql.gz").write_bytes(gzip.compress(dump.stdout))
    cached_face = {"id": face["id"], "key": cache_key.decode(), "decision": scenario.summarize_decision(decision)}
    return {"postgres_job_ids": job_ids, "cached_face": cached_face}


def main(release):
    write_captures()
    with tempfile.TemporaryDirectory() as directory:
        recorded = record_sqlite(release, Path(directory)) | record_postgres(release, Path(directory))
    (FIXTURES / "recorded.json").write_text(json.dumps(recorded, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
