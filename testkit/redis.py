"""A temporary Valkey server, the Redis-compatible cache that docker-compose.yml runs."""

import shutil
from contextlib import contextmanager

from testkit.requirements import require_or_skip
from testkit.server import Process, find_free_port


@contextmanager
def run_redis(directory):
    """Run a server on loopback with its log in `directory`, and yield its URL and its process."""
    port = find_free_port()
    program = require_or_skip(shutil.which("valkey-server"), "Valkey")
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    process = Process(command, directory / "redis.log", ready="Ready to accept connections", cwd=directory)
    try:
        process.start().wait_until_ready()
        yield f"redis://127.0.0.1:{port}", process
    finally:
        process.stop()
