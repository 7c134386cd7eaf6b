"""Runs the services of docker-compose.yml as processes, because CI has no Docker engine.

Each container gets a unique loopback address and each volume a directory. Commands, environments and health checks
come from the compose file, with only those addresses and paths replaced.
"""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg

from testkit.postgres import find_postgres_programs
from testkit.requirements import ROOT, require_or_skip
from testkit.server import RILIEVO, Process, Server, build_environment, wait_until


def load_compose_config(**settings):
    """Return the configuration as docker-compose resolves it with `settings`, and assert that there is no warning."""
    program = require_or_skip(shutil.which("docker-compose"), "docker-compose")
    command = [program, "--file", ROOT / "docker-compose.yml", "config", "--format", "json"]
    result = subprocess.run(command, env=build_environment(**settings), capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


class Topology:
    """The compose services, with `scale[name]` replicas each. The ExitStack `stack` stops them."""

    def __init__(self, directory, scale, stack):
        self.directory, self._stack = directory, stack
        self._services = load_compose_config()["services"]
        network = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"
        hosts = (f"{network}.{number}" for number in range(1, 255))
        self.addresses = {name: [next(hosts) for _ in range(scale.get(name, 1))] for name in self._services}
        self.containers = {}
        require_or_skip(shutil.which("valkey-server"), "Valkey")
        self._path = os.pathsep.join([str(Path(RILIEVO).parent), str(find_postgres_programs()), os.environ["PATH"]])

    def start_services(self):
        """Start the services in the order of their `depends_on`."""
        while pending := self._services.keys() - self.containers.keys():
            startable = [name for name in pending if pending.isdisjoint(self._services[name].get("depends_on", ()))]
            for name in startable:
                self.containers[name] = [self._start_container(name, address) for address in self.addresses[name]]
            for name in startable:
                for replica in range(len(self.addresses[name])):
                    self.wait_until_healthy(name, replica)

    @property
    def gateway(self):
        return Server(f"http://{self.addresses['gateway'][0]}:8000", self.read_secret("api_key"))

    def read_secret(self, name):
        return (self.directory / "secrets" / name).read_text()

    def restart(self, name, replica=0):
        self.containers[name][replica].start()
        self.wait_until_healthy(name, replica)

    def wait_until_healthy(self, name, replica):
        service, container = self._services[name], self.containers[name][replica]
        if "healthcheck" not in service:
            wait_until(lambda: not container.is_running, f"{name} to finish")
            assert container.stop() == 0, container.log.read_text()
            return
        container.wait_until_ready()
        address = self.addresses[name][replica]
        form, *check = (self._resolve(name, word, address) for word in service["healthcheck"]["test"])
        check = ["sh", "-c", *check] if form == "CMD-SHELL" else check
        assert subprocess.run(check, env=container.env, capture_output=True).returncode == 0, f"{name} is unhealthy"

    def _resolve(self, name, text, address):
        """Replace the container addresses, volume paths and service names in `text` with local ones."""
        text = re.sub(r"0\.0\.0\.0|127\.0\.0\.1", address, text).replace("$$", "$")
        for mount in self._services[name].get("volumes", ()):
            text = text.replace(mount["target"], str(self.directory / mount["source"]))
        # Where Docker's DNS would give one name several addresses, the setting lists them.
        if url := re.fullmatch(rf"(\w+://(?:\w+@)?)({'|'.join(self._services)})(:.*)", text):
            return ",".join(url[1] + host + url[3] for host in self.addresses[url[2]])
        return text

    def _start_container(self, name, address):
        service = self._services[name]
        command = [self._resolve(name, word, address) for word in service["command"]]
        variables = {key: self._resolve(name, value, address) for key, value in service.get("environment", {}).items()}
        home = self.directory / f"{name}-{address}"
        home.mkdir()
        env = build_environment(data_dir=home) | variables | {"PATH": self._path}
        options = {"env": env, "cwd": home, "ready": r"ready at|[Rr]eady to accept connections"}
        if name == "postgres":
            options["user"] = self._initialise_postgres(env, home)
            command += ["-D", str(home / "data"), "-k", str(home), "-F"]
        container = Process(command, self.directory / f"{name}-{address}.log", **options)
        self._stack.callback(container.stop)
        container.start()
        if name == "postgres":
            container.stop_signal = signal.SIGINT  # the official image's STOPSIGNAL
            container.wait_until_ready()
            login = {"user": env["POSTGRES_USER"], "password": Path(env["POSTGRES_PASSWORD_FILE"]).read_text()}
            with psycopg.connect(host=address, dbname="postgres", autocommit=True, **login) as connection:
                connection.execute(f"CREATE DATABASE {env['POSTGRES_DB']}")
        return container

    def _initialise_postgres(self, env, home):
        """Emulate the official image's entry point. Return the user to run as, because PostgreSQL refuses root."""
        user = "nobody" if os.geteuid() == 0 else None
        password_file = shutil.copy(env["POSTGRES_PASSWORD_FILE"], home)
        if user:
            self.directory.chmod(0o711)
            shutil.chown(home, user)
            shutil.chown(password_file, user)
        initdb = ["initdb", "data", "--username", env["POSTGRES_USER"], "--pwfile", password_file, "--no-sync"]
        initdb += ["--auth=scram-sha-256", "--encoding=UTF8", "--locale=C"]
        subprocess.run(initdb, env=env, cwd=home, user=user, check=True, stdout=subprocess.DEVNULL)
        with (home / "data" / "pg_hba.conf").open("a") as rules:
            rules.write("host all all all scram-sha-256\n")
        return user


@contextmanager
def run_topology(**scale):
    with tempfile.TemporaryDirectory(prefix="rilievo-compose-") as directory, ExitStack() as stack:
        topology = Topology(Path(directory), scale, stack)
        topology.start_services()
        yield topology
