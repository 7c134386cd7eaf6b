"""Many mixed requests, whose responses must not change. Linux only; it starts its own servers on loopback.

python -m benchmarks.soak memory [REQUESTS]    the memory and the thread count of one server
python -m benchmarks.soak kill [ROUNDS]        the compose topology, while depth replicas and workers are killed
"""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import httpx

from benchmarks.harness import read_memory_mb, run_temporary_server
from rilievo.errors import UnavailableError
from testkit.mixed_load import FullLoad
from testkit.server_calls import wait_until_idle
from testkit.topology import run_topology

THREAD_COUNT, ROUNDS_PER_READING, KILL_DELAY_S = 4, 3, 2


def require_idle(api, processes):
    """Wait until no request is in flight, and assert that no process has logged an error."""
    wait_until_idle(api)
    errors = [line for process in processes for line in process.read_log_lines() if line["level"] == "error"]
    assert not errors, errors


@click.group(help=__doc__)
def main():
    pass


@main.command("memory")
@click.argument("min_request_count", default=20_000)
def measure_memory_growth(min_request_count):
    with run_temporary_server() as (server, api):
        idle_mb, load, readings = read_memory_mb(server), FullLoad(api), []
        expected = load.run(rounds=1, threads=1)
        while load.request_count < min_request_count:
            responses = load.run(ROUNDS_PER_READING, THREAD_COUNT, seed=len(readings))
            assert responses == expected, responses - expected
            counts = {name: len([*Path(f"/proc/{server.process.pid}/{name}").iterdir()]) for name in ("task", "fd")}
            readings.append({"mb": read_memory_mb(server), "threads": counts["task"], "files": counts["fd"]})
        print(json.dumps({"requests": load.request_count, "idle_mb": idle_mb, "readings": readings}))
        require_idle(api, [server.process])


@main.command("kill")
@click.argument("round_count", default=4)
def kill_under_load(round_count):
    """Only a live stream, or a sequence that is being downloaded, may fail with its replica."""
    with run_topology(depth=2, worker=2) as topology, topology.gateway.create_client() as api:
        load = FullLoad(api)
        expected = load.run(rounds=1, threads=1)
        for index in range(round_count):
            with ThreadPoolExecutor(1) as pool:
                future = pool.submit(load.run, 2, THREAD_COUNT, index, (UnavailableError, httpx.RemoteProtocolError))
                time.sleep(KILL_DELAY_S)
                for name in ("depth", "worker"):
                    topology.containers[name][index % 2].kill()
                assert future.result() == expected, future.result() - expected
            for name in ("depth", "worker"):
                topology.restart(name, index % 2)
        require_idle(api, [*topology.containers["depth"], *topology.containers["worker"]])
    print(json.dumps({"requests": load.request_count, "retried_scenarios": load.retried}))


if __name__ == "__main__":
    main()
