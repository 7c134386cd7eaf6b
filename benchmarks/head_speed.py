"""The time and size of a rigged, textured head from a 1350 px photo, over HTTP.

python -m benchmarks.head_speed

The server's CPU time is the time on one core, and depends less on other load than the latency does.
"""

import numpy as np

from benchmarks.harness import read_cpu_seconds, report_failures, run_temporary_server, time_call
from testkit.requirements import SHARED

MAX_MS, MAX_BYTES = 100, 5e6
QUERIES = ("region=face", "region=head&blendshapes=true")


def measure_requests():
    """Print the figures of each of `QUERIES` on every third London person, and yield the missed targets."""
    photos = [path.read_bytes() for path in sorted((SHARED / "data" / "london").glob("*/neutral_front.jpg"))[::3]]
    with run_temporary_server() as (server, api):
        for query in QUERIES:
            for _ in range(2):  # the first pass fills the caches of both texture sizes
                start_s = read_cpu_seconds(server.process.pid)
                results = [time_call(api.post, f"/v1/mesh?{query}", content=photo, timeout=300) for photo in photos]
            cpu_ms = 1000 * (read_cpu_seconds(server.process.pid) - start_s) / len(photos)
            latencies_ms = [1000 * seconds for _, seconds in results]
            size = max(len(response.raise_for_status().content) for response, _ in results)
            latency = f"median {np.median(latencies_ms):.0f} ms, at most {max(latencies_ms):.0f} ms"
            print(f"{query}: {latency}; mean CPU time {cpu_ms:.0f} ms; at most {size / 1e6:.2f} MB")
            if np.median(latencies_ms) > MAX_MS or size > MAX_BYTES:
                yield f"{query} takes over {MAX_MS} ms or {MAX_BYTES / 1e6:.0f} MB"


if __name__ == "__main__":
    report_failures(measure_requests())
