"""Timing, server start-up, memory and CPU readings, the judges and section dispatch, for every benchmark."""

import os
import re
import sys
import tempfile
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from testkit.requirements import SHARED
from testkit.server import run_server
from testkit.weights import install_embedding_weights


def import_judge(name):
    """Return the module `name` of ../shared/judges, without writing bytecode there."""
    sys.dont_write_bytecode = True
    if (directory := str(SHARED / "judges")) not in sys.path:
        sys.path.insert(0, directory)
    return import_module(name)


def time_call(function, *args, clock=time.perf_counter, **kwargs):
    """Return the result of `function(*args, **kwargs)` and its duration in seconds on `clock`."""
    start = clock()
    return function(*args, **kwargs), clock() - start


@contextmanager
def run_temporary_server(**settings):
    """Run a server in a temporary directory, and yield it with an authenticated HTTP client."""
    install_embedding_weights()
    with tempfile.TemporaryDirectory() as path, run_server(path, **settings) as server, server.create_client() as api:
        yield server, api


def read_memory_mb(server=None, field="VmRSS"):
    """Return the resident memory (VmRSS) or its peak (VmHWM) of `server`, or of this process. Linux only."""
    status = Path(f"/proc/{server.process.pid if server else 'self'}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) >> 10


def read_cpu_seconds(pid):
    """Return the user and system time of a process. Linux only."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def report_failures(failures):
    """Exit with status 1 if the iterable `failures` describes any missed target, and otherwise with 0."""
    sys.exit("\n".join(f"Target missed: {failure}" for failure in failures) or None)


def run_sections(sections):
    """Run the sections named on the command line, or all. Each function may return or yield its missed targets."""
    report_failures(failure for name in sys.argv[1:] or sections for failure in sections[name]() or ())
