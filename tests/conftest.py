"""Fixtures shared by all test packages."""

import os

import pytest

from testkit.cli import cli
from testkit.engines import engine
from testkit.postgres import postgres_server, postgres_url
from testkit.server import api, client, local_server, server
from testkit.weights import install_embedding_weights

__all__ = ["api", "cli", "client", "engine", "local_server", "postgres_server", "postgres_url", "server"]

# These run first, so that a parallel run does not end with one process alone on a file that takes minutes.
SLOW_DIRECTORIES = ("deployment", "gateway", "manual", "page", "upgrade")


@pytest.fixture(scope="session", autouse=True)
def isolate_data_directory(tmp_path_factory):
    """Keep commands that run in this process away from the developer's own galleries and keys."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RILIEVO_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        yield


def pytest_sessionstart():
    install_embedding_weights()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name not in SLOW_DIRECTORIES)
    select_remote_tests(items)


def select_remote_tests(items):
    """With RILIEVO_TEST_URL, select only the tests that use the API and not the server's process or files."""
    if os.environ.get("RILIEVO_TEST_URL"):
        items[:] = [item for item in items if "api" in item.fixturenames and "local_server" not in item.fixturenames]
        for item in items:
            if item.path.parent.name == "gateway":
                item.add_marker("topology")
