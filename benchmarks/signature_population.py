"""Log indicators of the synthetic people that the judge in ../shared generates."""

import numpy as np

from benchmarks.harness import import_judge
from signature_service.matching.frames import select_frames
from signature_service.s3ds import signatures

sequences = import_judge("sequences")
EXPRESSION_NAMES, NOISE = list(sequences.EXPRESSIONS), sequences.NOISE
FIRST_COHORT, FIRST_IMPOSTOR = 500_000, 1_000_000


class JudgePopulation:
    """As in the judge, people are enrolled with three expressions and probed with three others."""

    def __init__(self, seed, noise, selection):
        self._population = population = sequences.Population(seed, NOISE[noise])
        # Only the selection's vertices are simulated, which is five times as fast.
        vertex_ids, corners = np.unique(population.triangles[selection], return_inverse=True)
        self._triangles = corners.reshape(-1, 3)
        population._neutral, population._bumps = population._neutral[vertex_ids], population._bumps[vertex_ids]
        population._identity = np.ascontiguousarray(population._identity[:, vertex_ids])
        population._expression = np.ascontiguousarray(population._expression[:, vertex_ids])

    def generate_enrolments(self, count):
        return [[self._simulate(person, index, (person + index) % 3) for index in range(3)] for person in range(count)]

    def generate_probes(self, count):
        return [[self._simulate(person, 10 + index, 3 + index) for index in range(3)] for person in range(count)]

    def generate_cohort(self, count, first=0):
        people = range(first, first + count)
        return [[self._simulate(FIRST_COHORT + n, index, (n + index) % 6) for index in range(3)] for n in people]

    def generate_impostors(self, count):
        return [self._simulate(FIRST_IMPOSTOR + person, 0, person % 6) for person in range(count)]

    def _simulate(self, person, session, expression):
        """Return the log indicators (frames, triangles) of one capture, as a gallery stores them."""
        vertices = self._population.capture(person, session, EXPRESSION_NAMES[expression])
        return select_frames(signatures(vertices, self._triangles, np.arange(len(self._triangles))))


def get_triangle_count():
    return len(sequences.Population(0, NOISE["low"]).triangles)
