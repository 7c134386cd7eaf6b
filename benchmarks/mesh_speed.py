"""Photo and video latency over HTTP against both MediaPipe models, by the judges in ../shared.

python -m benchmarks.mesh_speed PEER_PYTHON [--runs 5]

PEER_PYTHON is the interpreter of an environment with the packages that ../shared/judges/mediapipe_peer.py names.
"""

import json
import subprocess
import sys
from statistics import median

import click

from benchmarks.harness import report_failures, run_temporary_server
from testkit.requirements import SHARED
from testkit.server import Process, find_free_port

JUDGES = SHARED / "judges"
SIZES = "web_640", "studio_1350", "phone_12mp"
# By the peer's name and path, and then by Rilievo's options: the minimum speed-up at each of `SIZES`.
MIN_SPEEDUPS = {
    ("Face Mesh", ""): {"default": (1.2, 2, 4), "no_detail": (2, 2.5, 4)},
    ("Face Landmarker", "/landmarker"): {"default": (2, 2.5, 5)},
}
MIN_VIDEO_SPEEDUP = 3


def run_judge(name, server, peer_url, run_count):
    command = [sys.executable, "-B", JUDGES / name, server.url, server.key, peer_url]
    return [json.loads(subprocess.check_output(command)) for _ in range(run_count)]


def compare_photos(server, peer_url, run_count):
    """Print the medians over `run_count` runs of the judge, and yield the missed targets."""
    for (peer, path), minimums in MIN_SPEEDUPS.items():
        reports = run_judge("mesh_speed.py", server, peer_url + path, run_count)
        for index, size in enumerate(SIZES):
            medians = {name: median(report[size][name] for report in reports) for name in reports[0][size]}
            print(peer, size, medians)
            for name, values in minimums.items():
                if (speedup := medians[f"{name}_speedup"]) < values[index]:
                    yield f"the speed-up over {peer} for {size}, {name} is {speedup}; the minimum is {values[index]}"


def compare_video(server, peer_url, run_count):
    speedup = median(report["speedup"] for report in run_judge("expression_error.py", server, peer_url, run_count))
    print(f"Face Landmarker video: speed-up {speedup}")
    if speedup < MIN_VIDEO_SPEEDUP:
        yield f"the speed-up for video is {speedup}; the minimum is {MIN_VIDEO_SPEEDUP}"


@click.command(help=__doc__)
@click.argument("peer_python")
@click.option("--runs", "run_count", default=5)
def main(peer_python, run_count):
    options = ["--port", str(find_free_port()), "--no-access-log", "--app-dir", JUDGES]
    command = [peer_python, "-B", "-m", "uvicorn", "mediapipe_peer:app", *options]
    with run_temporary_server() as (server, _):
        peer = Process(command, server.data_dir.with_name("peer.log"), ready=r"running on (\S+)").start()
        try:
            arguments = server, peer.wait_until_ready()[1], run_count
            failures = [*compare_photos(*arguments), *compare_video(*arguments)]
        finally:
            peer.stop()
    report_failures(failures)


if __name__ == "__main__":
    main()
