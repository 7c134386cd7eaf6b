"""Fault injection: kills a signature service, or fills its disk, while it enrols and erases."""

import itertools
import random
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import httpx

from testkit.populations import SmallPopulation
from testkit.server import Server, build_environment, run_serve_command

POPULATION, GALLERY = SmallPopulation(), "/v1/galleries/g"
_WRITER_COUNT = 3


@contextmanager
def run_signature_service(directory, log, **settings):
    """Run a signature service on `directory`, and yield its process and an HTTP client."""
    env = build_environment(data_dir=directory, service_key="service", encryption_key="encryption", **settings)
    with run_serve_command(log, env, "signature") as (process, url), Server(url, "service").create_client() as api:
        process.stop_signal = signal.SIGKILL
        yield process, api


def enrol_person(api, person, session=0):
    """Enrol one synthetic capture of `person`, and return the response."""
    return api.post(f"{GALLERY}/identities/{person}/samples", content=POPULATION.generate_npz(person, session))


def count_samples_by_person(api):
    """Return each person's sample count, after checking the counts against the gallery's totals and a search."""
    names, cursor = [], {}
    while cursor.get("cursor", True):
        page = api.get(f"{GALLERY}/identities", params=cursor).raise_for_status().json()
        names, cursor = names + [int(item["name"]) for item in page["items"]], {"cursor": page["next"]}
    sample_counts = {name: len(api.get(f"{GALLERY}/identities/{name}").json()["samples"]) for name in names}
    record = api.get(GALLERY).raise_for_status().json()
    assert (record["identities"], record["samples"]) == (len(sample_counts), sum(sample_counts.values()))
    for name in names[-3:] if len(names) > 1 else []:
        response = api.post(f"{GALLERY}/identify", content=POPULATION.generate_npz(name, 9)).raise_for_status().json()
        assert response["candidates"][0]["identity"] == str(name)
    return sample_counts


def assert_database_intact(directory):
    """Assert that the SQLite database in `directory` passes its integrity check."""
    with closing(sqlite3.connect(directory / "galleries.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


class ExpectedState:
    """Tracks each person's possible sample counts: one value, or two while a request has no response."""

    def __init__(self):
        self.possible_counts, self.acknowledged = {}, {"POST": 0, "DELETE": 0}
        self._numbers = itertools.count()

    def write_until_disconnected(self, api, owned_people, rng, responses):
        """Enrol and erase at random until the connection fails. Each writer changes only its `owned_people`."""
        try:
            while True:
                is_erasure = owned_people and rng.random() < len(owned_people) / 40
                is_existing = owned_people and (is_erasure or rng.random() < 0.3)
                person = rng.choice(owned_people) if is_existing else next(self._numbers)
                (before,) = self.possible_counts.get(person, {0})
                after = 0 if is_erasure else before + 1
                self.possible_counts[person] = {before, after}
                url = f"{GALLERY}/identities/{person}"
                response = api.delete(url) if is_erasure else enrol_person(api, person, before)
                self.acknowledged[response.raise_for_status().request.method] += 1
                self.possible_counts[person] = {after}
                owned_people = [other for other in owned_people if other != person] + [person] * (not is_erasure)
                responses.release()
        except httpx.TransportError:
            return

    def assert_matches(self, sample_counts):
        """Assert that the stored `sample_counts` are possible, and make them the new baseline."""
        for person in self.possible_counts.keys() | sample_counts.keys():
            expected = self.possible_counts.get(person, {0})
            assert sample_counts.get(person, 0) in expected, f"person {person} was lost or restored"
        self.possible_counts = {person: {count} for person, count in sample_counts.items()}


def run_kill_rounds(directory, rounds, **settings):
    """Kill the service `rounds` times under load, and assert that every acknowledged change is durable.

    Returns:
        The number of acknowledged requests, by HTTP method.
    """
    state, rng = ExpectedState(), random.Random(0)
    for remaining in range(rounds, -1, -1):
        with run_signature_service(directory / "data", directory / "log", **settings) as (process, api):
            api.put(GALLERY).raise_for_status()
            state.assert_matches(sample_counts := count_samples_by_person(api))
            if not remaining:
                break
            responses = threading.Semaphore(0)
            with ThreadPoolExecutor(_WRITER_COUNT) as executor:
                owned = [list(sample_counts)[index::_WRITER_COUNT] for index in range(_WRITER_COUNT)]
                write = partial(executor.submit, state.write_until_disconnected, api)
                writers = [write(people, random.Random(rng.random()), responses) for people in owned]
                has_progressed = all(responses.acquire(timeout=60) for _ in range(rng.randint(30, 60)))
                time.sleep(rng.random() / 100)
                process.kill()
            for writer in writers:
                writer.result()
            assert has_progressed
    if not settings:
        assert_database_intact(directory / "data")
    return state.acknowledged


def fill_disk(api, free_space):
    """Enrol until the disk is full, and again after calling `free_space`. Return the error's detail."""
    api.put(GALLERY).raise_for_status()
    for person in range(10_000):
        if (response := enrol_person(api, person)).status_code != 201:
            break
    assert (response.status_code, response.json()["code"]) == (503, "unavailable")
    assert count_samples_by_person(api) == dict.fromkeys(range(person), 1)
    free_space()
    enrol_person(api, person).raise_for_status()
    api.delete(f"{GALLERY}/identities/0").raise_for_status()
    assert count_samples_by_person(api) == dict.fromkeys(range(1, person + 1), 1)
    return response.json()["detail"]
