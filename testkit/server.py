"""Real `rilievo serve` processes, and clients for them.

`server` and `api` are session-scoped, so give each resource that a test creates a unique name. If RILIEVO_TEST_URL and
RILIEVO_TEST_KEY are set, they connect to that gateway instead, so that the same tests check the compose topology.
"""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from rilievo import Client
from testkit import UNREACHABLE_EMBEDDING_URL

RILIEVO = str(Path(sys.executable).with_name("rilievo"))
START_TIMEOUT_S = 400  # a first start compiles the kernels, in CI beside other work


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, description, timeout_s=60):
    """Poll `condition()` and return its first truthy value. Fail after `timeout_s`, naming `description`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout_s} s waiting for {description}"
        time.sleep(0.05)
    return value


def build_environment(**settings):
    """Return this process's environment, with its RILIEVO_* variables replaced by `settings` (`data_dir=...`)."""
    inherited = {name: value for name, value in os.environ.items() if not re.match("RILIEVO_(?!WEIGHTS_DIR)", name)}
    settings = {"embedding_url": UNREACHABLE_EMBEDDING_URL} | settings
    return inherited | {f"RILIEVO_{name.upper()}": str(value) for name, value in settings.items()}


class Process:
    """A restartable subprocess that appends its output to the file `log`. It is ready once that matches `ready`."""

    def __init__(self, command, log, env=None, ready=r"ready at (\S+)", **popen):
        self.command, self.log, self.env, self.ready, self._options = command, Path(log), env, ready, popen
        self.stop_signal = signal.SIGTERM
        self._popen = None

    def start(self):
        with self.log.open("ab") as log:
            self._log_offset = log.tell()
            self._popen = subprocess.Popen(self.command, env=self.env, stdout=log, stderr=log, **self._options)
        return self

    def wait_until_ready(self):
        """Return the match of the pattern `ready` in the output since the last start."""

        def find_ready_message():
            text = self.log.read_bytes()[self._log_offset :].decode()
            assert self._popen.poll() is None, f"{self.command} exited:\n{text}"
            return re.search(self.ready, text)

        return wait_until(find_ready_message, f"{self.command} to start", START_TIMEOUT_S)

    @property
    def pid(self):
        return self._popen.pid

    @property
    def is_running(self):
        return self._popen is not None and self._popen.poll() is None

    def kill(self):
        self._popen.kill()
        self._popen.wait()

    def stop(self):
        """Send `stop_signal` and return the exit status, or None if the process was never started."""
        if self._popen is None:
            return None
        self._popen.send_signal(self.stop_signal)
        try:
            return self._popen.wait(40)
        finally:
            self.kill()

    def read_log_lines(self):
        return [json.loads(line) for line in self.log.read_text().splitlines() if line.startswith("{")]


@dataclass
class Server:
    """The URL and admin key of a running server."""

    url: str
    key: str
    process: Process | None = None  # None, like `data_dir`, when the tests did not start it
    data_dir: Path | None = None

    def create_client(self, key=None):
        headers = {"Authorization": f"Bearer {key or self.key}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)


@contextmanager
def run_serve_command(log, env, role=None, port=0):
    """Run `rilievo serve`, or one `role` of it, with the variables `env`. Yield its process and its URL."""
    process = Process([RILIEVO, "serve", "--port", str(port), *(("--role", role) if role else ())], log, env)
    try:
        yield process, process.start().wait_until_ready()[1]
    finally:
        process.stop()


@contextmanager
def run_server(directory, **settings):
    """Run `rilievo serve` on a free port. Its data and log are in `directory`, which a later server can reuse."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    data_dir, log = Path(directory, "data"), Path(directory, "log")
    with run_serve_command(log, build_environment(data_dir=data_dir, **settings)) as (process, url):
        yield Server(url, settings.get("api_key") or (data_dir / "api_key").read_text(), process, data_dir)


def run_server_without_depth(directory, **settings):
    """Like `run_server`, but the depth service is down. It starts in half the time, and meshes need no such service."""
    return run_server(directory, depth_url=f"http://127.0.0.1:{find_free_port()}", service_key="service", **settings)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    if url := os.environ.get("RILIEVO_TEST_URL"):
        yield Server(url, os.environ["RILIEVO_TEST_KEY"])
    else:
        with run_server(tmp_path_factory.mktemp("server")) as started:
            yield started


@pytest.fixture(scope="session")
def local_server(server):
    """The same server, for tests that inspect its process or files. A run against a URL deselects them."""
    return server


@pytest.fixture(scope="session")
def api(server):
    """An httpx client with the server's address and an admin key."""
    with server.create_client() as client:
        yield client


@pytest.fixture(scope="session")
def client(server):
    """Rilievo's own client, with the same address and key."""
    with Client(server.url, server.key) as rilievo_client:
        yield rilievo_client


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, run_server(directory):
        print("The server starts.")
