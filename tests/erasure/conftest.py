"""Fixtures that run a server on each storage backend."""

from dataclasses import dataclass

import pytest

from testkit.postgres import create_database
from testkit.redis import run_redis
from testkit.server import Process, Server, run_server
from testkit.server_calls import create_gallery


@dataclass
class Deployment:
    server: Server
    settings: dict  # the settings with which another process uses the same storage
    redis_process: Process | None


@pytest.fixture(scope="package")
def postgres_deployment(postgres_server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("erasure")
    with run_redis(directory) as (redis_url, redis_process):
        settings = {"database_url": create_database(postgres_server), "redis_url": redis_url}
        with run_server(directory, **settings) as server:
            yield Deployment(server, settings | {"data_dir": server.data_dir}, redis_process)


@pytest.fixture(params=["sqlite", "postgresql-redis"])
def deployment(request):
    """Function-scoped, because pytest would restart a wider fixture's server whenever the parameter changes."""
    if request.param == "postgresql-redis":
        return request.getfixturevalue("postgres_deployment")
    server = request.getfixturevalue("local_server")
    return Deployment(server, {"data_dir": server.data_dir}, None)


@pytest.fixture
def client(deployment):
    with deployment.server.create_client() as client:
        yield client


@pytest.fixture
def gallery_url(client):
    return f"/v1/galleries/{create_gallery(client)}"
