"""A photo's latency beside four long requests, and the time until abandoned work stops. Linux only; use two cores.

python -m benchmarks.under_load [embedded] [compose] [routes]

The photos are the rendered sample with sensor noise, and the videos repeat a GRID clip at 1280x720. The sections
`embedded` and `compose` load the server with sequences, and `routes` with each other kind of long request.
"""

import io
import select
import time
from contextlib import ExitStack, contextmanager

import cv2
import httpx
import numpy as np

from benchmarks.gateway_speed import make_photo, open_connection, time_post_ms
from benchmarks.harness import read_cpu_seconds, run_sections, run_temporary_server
from benchmarks.signature_speed import PASSPHRASE, write_backup
from rilievo.sample import read_sample_photo
from rilievo.schemas.sequences import MAX_FRAMES_PER_REQUEST
from testkit.clips import encode_video
from testkit.crowds import Cutout, Placement, compose_group
from testkit.requirements import SHARED
from testkit.server_calls import submit_job, wait_for_job
from testkit.topology import run_topology
from testkit.tracking_clips import read_video_frames

REQUEST_COUNT, PHOTO_COUNT, PHOTO_INTERVAL_S, PERSON_COUNT = 4, 100, 0.01, 100_000
MAX_LATENCY_RATIO, MAX_STOP_TIME_S = 5, 1
ROUTE = "/v1/mesh?format=ply&texture=false"
_IDLE_WINDOW_S, _IDLE_CPU_FRACTION = 0.2, 0.15


def make_video():
    frames = [cv2.resize(frame, (1280, 720)) for frame in read_video_frames(SHARED / "data/videos/grid/bbaf2n.mpg")]
    return encode_video(frames, "mpegts", crf="30") * (MAX_FRAMES_PER_REQUEST // len(frames))


def make_crowd():
    placements = [Placement(240 + 480 * column, 240 + 480 * row, 120) for row, column in np.ndindex(8, 8)]
    cutouts = [Cutout.from_photo(read_sample_photo())] * len(placements)
    return compose_group(np.full((3840, 3840, 3), 160, np.uint8), cutouts, placements)


def encode_form(field, data):
    """Return the body and the content type of a multipart form with one file."""
    request = httpx.Request("POST", "/", files={field: data})
    return request.read(), request.headers["content-type"]


@contextmanager
def send_long_requests(server, path, body, content_type="application/octet-stream"):
    """Send `REQUEST_COUNT` requests, and disconnect at the end of the block. One must still be in progress then."""
    headers = {"Authorization": f"Bearer {server.key}", "Content-Type": content_type, "X-Passphrase": PASSPHRASE}
    with ExitStack() as stack:
        connections = [stack.enter_context(open_connection(server.url)) for _ in range(REQUEST_COUNT)]
        for index, connection in enumerate(connections):
            connection.request("POST" if body else "GET", path.format(index=index), body, headers)
        time.sleep(1)
        yield
        answered = select.select([connection.sock for connection in connections], [], [], 0)[0]
        assert len(answered) < REQUEST_COUNT, f"The requests to {path} ended too soon."


def time_photos_ms(server, photo, count):
    times_ms = []
    with open_connection(server.url) as connection:
        for _ in range(count):
            time.sleep(PHOTO_INTERVAL_S)
            times_ms.append(time_post_ms(connection, ROUTE, photo, server.key))
    return times_ms


def time_until_idle_s(pid, start):
    """Return the time from `start` to the beginning of the first interval in which the process `pid` is idle."""
    while True:
        elapsed_s, cpu_s = time.perf_counter() - start, read_cpu_seconds(pid)
        time.sleep(_IDLE_WINDOW_S)
        if read_cpu_seconds(pid) - cpu_s < _IDLE_CPU_FRACTION * _IDLE_WINDOW_S:
            return elapsed_s


def measure_server(server, depth_pid, video):
    """Print the figures of `server`, whose depth service is the process `depth_pid`, and yield its missed targets."""
    photos = {side: make_photo(side, side) for side in (640, 1350)}
    idle_ms = {side: np.median(time_photos_ms(server, photo, 30)) for side, photo in photos.items()}
    with send_long_requests(server, "/v1/sequences", video):
        loaded_ms = {side: time_photos_ms(server, photo, PHOTO_COUNT) for side, photo in photos.items()}
    stop_times_s = {"disconnect": time_until_idle_s(depth_pid, time.perf_counter())}
    with server.create_client() as api:
        job_id = submit_job(api, video, "video.ts", kind="sequence")
        wait_for_job(api, job_id, lambda job: job["done"])
        start = time.perf_counter()
        api.delete(f"/v1/jobs/{job_id}").raise_for_status()
        stop_times_s["job cancellation"] = time_until_idle_s(depth_pid, start)
    for side, times_ms in loaded_ms.items():
        median_ms, p99_ms = np.percentile(times_ms, (50, 99))
        ratio = p99_ms / idle_ms[side]
        print(f"{side} px: idle {idle_ms[side]:.1f} ms; loaded {median_ms:.1f} ms, p99 {p99_ms:.1f} ms ({ratio:.1f}x)")
        if ratio > MAX_LATENCY_RATIO:
            yield f"p99 at {side} px"
    for event, seconds in stop_times_s.items():
        print(f"Work stops {seconds:.2f} s after a {event}")
        if seconds > MAX_STOP_TIME_S:
            yield f"stop after a {event}"


def measure_embedded():
    with run_temporary_server() as (server, _):
        yield from measure_server(server, server.process.pid, make_video())


def measure_compose():
    with run_topology() as topology:
        yield from measure_server(topology.gateway, topology.containers["depth"][0].pid, make_video())


def measure_routes():
    photo, video, crowd = make_photo(640, 640), encode_form("video", make_video()), encode_form("image", make_crowd())
    write_backup(backup := io.BytesIO(), PERSON_COUNT)
    requests = {
        "/v1/mesh?face=all&region=head&format=obj": crowd,
        "/v1/galleries/photos/identify?face=all": crowd,
        "/v1/mesh?region=head": video,
        "/v1/measurements": video,
        "/v1/galleries/photos/identify": video,
        "/v1/galleries/copy{index}/import": [backup.getvalue()],
        "/v1/galleries/large/export": [None],
    }
    with run_temporary_server() as (server, api):
        api.put("/v1/galleries/photos", json={"features": "appearance"}).raise_for_status()
        api.post("/v1/galleries/photos/identities/ada/samples", files={"image": photo}).raise_for_status()
        api.post("/v1/mesh?region=head", content=photo).raise_for_status()  # loads the head model
        passphrase = {"X-Passphrase": PASSPHRASE}
        api.post("/v1/galleries/large/import", content=backup.getvalue(), headers=passphrase).raise_for_status()
        idle_ms = np.median(time_photos_ms(server, photo, 30))
        for path, request in requests.items():
            with send_long_requests(server, path, *request):
                ratio = np.percentile(time_photos_ms(server, photo, PHOTO_COUNT), 99) / idle_ms
            stop_time_s = time_until_idle_s(server.process.pid, time.perf_counter())
            print(f"{path}: p99 {ratio:.1f}x the idle median; stops {stop_time_s:.2f} s after a disconnect", flush=True)
            if ratio > MAX_LATENCY_RATIO or stop_time_s > MAX_STOP_TIME_S:
                yield path


if __name__ == "__main__":
    run_sections({"embedded": measure_embedded, "compose": measure_compose, "routes": measure_routes})
