"""The gateway's overhead, and the server's behaviour under load. Linux only; it starts its own servers on loopback.

python -m benchmarks.gateway_speed [start] [overhead] [cache] [cores] [overload] [jobs] [refusals]
"""

import asyncio
import http.client
import json
import os
import re
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from benchmarks.harness import read_memory_mb, time_call
from rilievo.io.archives import write_zip
from testkit.photos import encode_image, load_sample_image
from testkit.redis import run_redis
from testkit.server import build_environment, run_serve_command, run_server
from testkit.server_calls import list_oversized_uploads, send_endless_upload, submit_job, wait_for_job_end

FAST_MESH_ROUTE = "/v1/mesh?format=ply&texture=false&detail=false"
KEY = "benchmark"
CORES = sorted(os.sched_getaffinity(0))


def make_photo(width, height):
    """Return the rendered sample as a JPEG, with sensor noise so that its file size is realistic."""
    canvas = Image.new("RGB", (width, height), "grey")
    canvas.paste(load_sample_image().resize((width, width)))
    noise = np.random.default_rng(0).integers(0, 6, (height, width, 1))
    return encode_image(Image.fromarray(np.clip(np.asarray(canvas) + noise, 0, 255).astype(np.uint8)), quality=90)


def make_100_kb_photo():
    return make_photo(640, 640).ljust(100_000, b"\0")


def open_connection(url):
    """Use the standard library's client, which takes less CPU time from the server than httpx would."""
    return closing(http.client.HTTPConnection(urlsplit(url).netloc))


def time_post_ms(connection, path, body, key=KEY):
    start = time.perf_counter()
    connection.request("POST", path, body, {"Authorization": f"Bearer {key}"})
    response = connection.getresponse()
    content = response.read()
    assert response.status < 300, content
    return 1000 * (time.perf_counter() - start)


@contextmanager
def run_pinned_server(cores, directory):
    """Run a server on `cores`, and meanwhile pin this process to the other cores, if there are any."""
    os.sched_setaffinity(0, cores)
    try:
        with run_server(directory, api_key=KEY) as server:
            os.sched_setaffinity(0, set(CORES) - set(cores) or CORES)
            yield server
    finally:
        os.sched_setaffinity(0, CORES)


def encode_request(route, body):
    head = f"POST {route} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    return f"{head}\r\n\r\n".encode() + body


def parse_response_head(head):
    """Return the status and the length of the body."""
    return int(head.split()[1]), int(re.search(rb"content-length: (\d+)", head)[1])


def measure_throughput(server, body, route=FAST_MESH_ROUTE, duration_s=3, client_count=6):
    """Return the requests per second that `client_count` closed-loop clients achieve.

    They use bare sockets, because their CPU time is taken from a server that uses every core.
    """
    request = encode_request(route, body)

    def post_until(deadline):
        with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
            request_count = 0
            while time.perf_counter() < deadline:
                connection.sendall(request)
                head, _, content = connection.recv(4096).partition(b"\r\n\r\n")  # the server writes it in one piece
                status, byte_count = parse_response_head(head)
                if byte_count > len(content):
                    content += connection.recv(byte_count - len(content), socket.MSG_WAITALL)
                assert (status, len(content)) == (200, byte_count), content[:200]
                request_count += 1
            return request_count

    start = time.perf_counter()
    with ThreadPoolExecutor(client_count) as pool:
        return sum(pool.map(post_until, [start + duration_s] * client_count)) / (time.perf_counter() - start)


def measure_start_up(directory):
    body = make_100_kb_photo()
    with run_server(directory, api_key=KEY):
        pass  # so that the measured start is a warm one
    start = time.perf_counter()
    with run_server(directory, api_key=KEY) as server, open_connection(server.url) as connection:
        report = {"ready_s": time.perf_counter() - start, "idle_mb": read_memory_mb(server)}
        first_ms, *later_ms = (time_post_ms(connection, FAST_MESH_ROUTE, body) for _ in range(30))
    return report | {"first_request_ms": first_ms, "later_requests_ms": np.median(later_ms)}


def measure_overhead(directory, round_count=400):
    """Send one photo, in random order, directly to the depth service and through each deployment of the gateway."""
    body = make_100_kb_photo()
    with ExitStack() as stack:

        def start_role(name, **urls):
            env = build_environment(data_dir=directory / name, service_key=KEY, api_key=KEY, encryption_key=KEY, **urls)
            return stack.enter_context(run_serve_command(directory / f"{name}.log", env, name))[1]

        depth_url = start_role("depth")
        urls = [depth_url, start_role("gateway", depth_url=depth_url, signature_url=depth_url)]
        urls.append(stack.enter_context(run_server(directory / "one_process", api_key=KEY)).url)
        connections = [stack.enter_context(open_connection(url)) for url in urls]
        times_ms, rng = np.empty((round_count, len(urls))), np.random.default_rng(0)
        for row in times_ms:
            for column in rng.permutation(len(urls)):
                row[column] = time_post_ms(connections[column], FAST_MESH_ROUTE, body)
    direct, separate, one_process = np.median(times_ms, axis=0)
    return {"direct_ms": direct, "one_process_adds_ms": one_process - direct, "separate_adds_ms": separate - direct}


def measure_cache_hits(directory, request_count=200):
    report, bodies = {}, {"100_kb": make_100_kb_photo(), "12_mp": make_photo(3024, 4032)}
    with run_redis(directory) as (redis_url, _):
        for name, settings in {"memory": {}, "redis": {"redis_url": redis_url}}.items():
            with run_server(directory / name, api_key=KEY, **settings) as server, open_connection(server.url) as api:
                for size, body in bodies.items():
                    _, *hits_ms = (time_post_ms(api, "/v1/faces", body) for _ in range(request_count))
                    report[f"{name}_hit_{size}_ms"] = np.median(hits_ms)
    return report | {"12_mp_bytes": len(bodies["12_mp"])}


def measure_core_scaling(directory, round_count=3, duration_s=1):
    """Alternate between one core, two cores, and the upper bound: a separate server on each of the two cores."""
    report, bodies = {}, {"12_mp": make_photo(3024, 4032), "640_px": make_photo(640, 640)}
    routes = {"fast": FAST_MESH_ROUTE, "default": "/v1/mesh"}
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        first, second, both = (
            stack.enter_context(run_pinned_server(cores, directory / str(index)))
            for index, cores in enumerate((CORES[:1], CORES[1:2], CORES[:2]))
        )
        for (size, body), (name, route) in product(bodies.items(), routes.items()):
            measure = partial(measure_throughput, body=body, route=route, duration_s=duration_s)
            setups = [first], [both], [first, second]
            rates = [[sum(pool.map(measure, servers)) for servers in setups] for _ in range(round_count)]
            one_core, two_cores, two_servers = np.median(rates, axis=0)
            report[f"{size}_{name}_per_s_on_1_and_2"] = one_core, two_cores
            report[f"{size}_{name}_speedup_and_bound"] = two_cores / one_core, two_servers / one_core
    return report


async def generate_load(server, body, rate_per_s, duration_s):
    """Send open-loop load at a fixed rate.

    Returns:
        The status and latency in ms of each request (N, 2), the server's memory in MB at each second, and the
        achieved requests per second.
    """
    port, request, pool = urlsplit(server.url).port, encode_request(FAST_MESH_ROUTE, body), []

    async def send_request():
        start = time.perf_counter()
        reader, writer = connection = pool.pop() if pool else await asyncio.open_connection("127.0.0.1", port)
        writer.write(request)
        status, byte_count = parse_response_head(await reader.readuntil(b"\r\n\r\n"))
        await reader.readexactly(byte_count)
        elapsed_ms = 1000 * (time.perf_counter() - start)
        await writer.drain()
        pool.append(connection)
        return status, elapsed_ms

    tasks, memory_mb, start = [], [], time.perf_counter()
    for index in range(rate_per_s * duration_s):
        await asyncio.sleep(start + index / rate_per_s - time.perf_counter())
        tasks.append(asyncio.create_task(send_request()))
        if (index + 1) % rate_per_s == 0:
            memory_mb.append(read_memory_mb(server))
    offered_per_s = len(tasks) / (time.perf_counter() - start)
    responses = await asyncio.wait_for(asyncio.gather(*tasks), 60)
    for _, writer in pool:
        writer.close()
    return np.array(responses), memory_mb, offered_per_s


def measure_overload(directory, duration_s=20):
    """Offer five times the capacity. The server and the load generator have one core each, so they do not compete."""
    body = make_photo(3024, 4032)
    with run_pinned_server(CORES[:1], directory) as server:
        capacity = measure_throughput(server, body)
        responses, memory_mb, offered_per_s = asyncio.run(generate_load(server, body, round(5 * capacity), duration_s))
    accepted_ms, rejected_ms = (responses[responses[:, 0] == status, 1] for status in (200, 503))
    return {
        "capacity_per_s": capacity,
        "offered_per_s": offered_per_s,
        "accepted_per_s": len(accepted_ms) / duration_s,
        "accepted_median_ms": np.median(accepted_ms),
        "accepted_p99_ms": np.percentile(accepted_ms, 99),
        "rejected_median_ms": np.median(rejected_ms),
        "other_responses": len(responses) - len(accepted_ms) - len(rejected_ms),
        "memory_mb_by_second": memory_mb,
    }


def measure_job_throughput(directory, photo_count=600):
    archive = write_zip(dict.fromkeys((f"{index}.jpg" for index in range(photo_count)), make_photo(640, 640)))
    with run_server(directory, api_key=KEY) as server, server.create_client() as api:
        start = time.perf_counter()
        job = wait_for_job_end(api, submit_job(api, archive, kind="mesh", format="ply", texture=False, detail=False))
        assert job["errors"] == []
        return {"640_px_per_s": photo_count / (time.perf_counter() - start), "memory_mb": read_memory_mb(server)}


def measure_rejections(directory, idle_s=25):
    """Measure the time to reject input that exceeds each limit, and the server's peak memory."""
    with run_server(directory, api_key=KEY) as server, server.create_client() as api:
        report = {"peak_mb_before": read_memory_mb(server, "VmHWM")}
        for limit, (route, body) in list_oversized_uploads().items():
            response = api.post(route, content=body)
            assert response.is_client_error
            report[f"{limit}_ms"] = 1000 * response.elapsed.total_seconds()
        report["peak_mb_after_oversized"] = read_memory_mb(server, "VmHWM")
        (status, _), seconds = time_call(send_endless_upload, server, "/v1/mesh")
        assert status == 413
        report |= {"endless_chunks_ms": 1000 * seconds, "peak_mb": read_memory_mb(server, "VmHWM")}
        time.sleep(idle_s)
        return report | {"final_idle_mb": read_memory_mb(server)}


SECTIONS = {
    "start": measure_start_up,
    "overhead": measure_overhead,
    "cache": measure_cache_hits,
    "cores": measure_core_scaling,
    "overload": measure_overload,
    "jobs": measure_job_throughput,
    "refusals": measure_rejections,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or SECTIONS:
        with tempfile.TemporaryDirectory() as directory:
            report = SECTIONS[name](Path(directory))
        print(name, json.dumps({key: np.round(value, 2).tolist() for key, value in report.items()}), flush=True)
