"""`WS /v1/streams`: the time of a live frame beside Face Landmarker's, and eight streams at 30 frames a second.

python -m benchmarks.stream_speed PEER_PYTHON

PEER_PYTHON is the interpreter of an environment with mediapipe==0.10.21. The frames are those of a GRID video, as
640x512 JPEGs. Both sides decode them. Rilievo's time includes the WebSocket; the peer has no server.
"""

import asyncio
import json
import subprocess
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from PIL import Image

from benchmarks.harness import read_cpu_seconds, report_failures, run_temporary_server
from rilievo import AsyncClient, Client
from testkit.photos import encode_image
from testkit.requirements import SHARED
from testkit.tracking_clips import read_video_frames

ROUND_COUNT, STREAM_COUNT, FPS, DURATION_S = 5, 8, 30, 10
MAX_TIME_RATIO, MIN_ANSWERED_FRACTION = 0.5, 0.95


def compare_with_peer(server, peer_python, frames):
    """Return the median wall and CPU ms per frame of Rilievo and of the peer, over interleaved rounds."""
    command = [peer_python, Path(__file__).with_name("stream_peer.py"), SHARED / "data/peers/face_landmarker.task"]
    pipes, rounds = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}, []
    with (
        tempfile.TemporaryDirectory() as directory,
        subprocess.Popen(command, text=True, **pipes) as peer,
        Client(server.url, server.key).stream() as stream,
    ):
        for index, data in enumerate(frames):
            Path(directory, f"{index:04}.jpg").write_bytes(data)
        for _ in range(ROUND_COUNT):
            start, start_cpu = time.perf_counter(), read_cpu_seconds(server.process.pid)
            assert all(stream.track(data).found for data in frames)
            seconds = np.array([time.perf_counter() - start, read_cpu_seconds(server.process.pid) - start_cpu])
            print(directory, file=peer.stdin, flush=True)
            rounds.append([1000 * seconds / len(frames), json.loads(peer.stdout.readline())])
    return np.median(rounds, axis=0)


async def run_paced_stream(client, frames, delay_s):
    """Send frames at `FPS`, and return the latency in ms of each one that was answered with a face."""
    send_times, latencies_ms, count = [], [], FPS * DURATION_S
    async with client.stream() as stream:

        async def send_frames():
            start = time.perf_counter() + delay_s
            for index in range(count):
                await asyncio.sleep(start + index / FPS - time.perf_counter())
                send_times.append(time.perf_counter())
                await stream.send(frames[index % len(frames)])

        sender, index = asyncio.create_task(send_frames()), -1
        while index < count - 1:
            reply = await stream.receive()
            index = reply.frame
            latencies_ms += [1000 * (time.perf_counter() - send_times[index])] * reply.found
        await sender
    return latencies_ms


async def run_concurrent_streams(server, frames):
    async with AsyncClient(server.url, server.key) as client:
        delays_s = np.arange(STREAM_COUNT) / (STREAM_COUNT * FPS)
        return np.concatenate(await asyncio.gather(*(run_paced_stream(client, frames, delay) for delay in delays_s)))


@click.command(help=__doc__)
@click.argument("peer_python")
def main(peer_python):
    video = read_video_frames(SHARED / "data/videos/grid/bbaf2n.mpg")
    frames = [encode_image(Image.fromarray(pixels).resize((640, 512)), quality=80) for pixels in video]
    frames += frames[::-1]  # so that the clip repeats without a cut
    with run_temporary_server() as (server, _):
        (frame_ms, frame_cpu_ms), (peer_ms, peer_cpu_ms) = compare_with_peer(server, peer_python, frames)
        start_cpu = read_cpu_seconds(server.process.pid)
        latencies_ms = asyncio.run(run_concurrent_streams(server, frames))
        cpu_ms = 1000 * (read_cpu_seconds(server.process.pid) - start_cpu) / len(latencies_ms)
    answered = len(latencies_ms) / (STREAM_COUNT * FPS * DURATION_S)
    print(f"One stream: {frame_ms:.1f} ms a frame ({frame_cpu_ms:.1f} of CPU)")
    print(f"Peer: {peer_ms:.1f} ms a frame ({peer_cpu_ms:.1f} of CPU)")
    print(f"{STREAM_COUNT} streams: {answered:.1%} of the frames answered, with {cpu_ms:.1f} ms of CPU each")
    print("Latency: median {:.1f} ms, 95th percentile {:.1f} ms".format(*np.percentile(latencies_ms, (50, 95))))
    checks = {"frame time": frame_ms <= MAX_TIME_RATIO * peer_ms, "answered frames": answered >= MIN_ANSWERED_FRACTION}
    report_failures(name for name, is_met in checks.items() if not is_met)


if __name__ == "__main__":
    main()
