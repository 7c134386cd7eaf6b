"""The in-memory vectors and model of one gallery, synchronised with the database by revision number.

The model is never stored. It is a pure function of the gallery's first remaining people, so every replica computes the
same one, and a model that was trained on an erased person is discarded before the next search.
"""

import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from rilievo.arrays import Floats, Ints
from rilievo.errors import NotFoundError
from rilievo.server.timing import time_stage
from signature_service.configuration import EmbeddingPin, Pin
from signature_service.matching.cohort import MAX_SCORED_SAMPLES, CohortModel
from signature_service.matching.ecoc import Ecoc
from signature_service.matching.fitting import AnyModel, PreparedPeople, fit_model
from signature_service.matching.model import MAX_CAPTURES, PooledPeople, get_training_size
from signature_service.search.quantized import QuantizedVectors
from signature_service.search.vectors import ERASED, IDENTITY, GalleryVectors
from signature_service.storage.people import PeopleRepository
from signature_service.storage.store import GalleryRow, GalleryStore

_log = logging.getLogger(__name__)
_STALE_SIZE_RATIO = 1.25  # a fit is stale once the training set is this many times as large
_MAX_BLOCKING_FIT_PEOPLE = 64
_MAX_CACHED_NAMES = 2048
_MAX_CACHED_SAMPLE_BYTES, _ARRAY_BYTES = 2 << 20, 300  # the latter is the overhead of each cached sample


@dataclass(frozen=True)
class IndexFit:
    """A fitted model, the gallery's vectors quantised in its metric, and the state that it was trained on."""

    model: AnyModel
    prior: str | None
    quantized: QuantizedVectors
    revisions: bytes  # of the people in the training set
    erasures: int  # the gallery's erasure count when the training set was read
    identity_sample_counts: list[int]  # of the identities in the training set


@dataclass(frozen=True)
class TrainingSet:
    """A snapshot of the inputs of a fit, so that fitting needs neither the lock nor a transaction."""

    pin: Pin | EmbeddingPin
    people: list[list[Floats]]
    revisions: bytes
    erasures: int
    identity_sample_counts: list[int]

    def fit(self, vectors: GalleryVectors) -> IndexFit:
        """Fit the model, and quantise all of `vectors` in its metric."""
        prior = self.pin.find_prior()
        model = fit_model(self.people, prior)
        quantized = QuantizedVectors(model.metric)
        quantized.update(vectors, np.arange(vectors.row_count))
        prior_name = prior.name if prior else None
        return IndexFit(model, prior_name, quantized, self.revisions, self.erasures, self.identity_sample_counts)


class GalleryIndex:
    """The search index of one gallery. Use it only inside `synchronize`, which holds its lock."""

    gallery: GalleryRow
    people: PeopleRepository

    def __init__(self, store: GalleryStore, gallery_id: int, executor: Executor) -> None:
        self._store, self._gallery_id, self._executor = store, gallery_id, executor
        self._lock = threading.Lock()
        self._is_refitting = False
        self.gallery_name: str | None = None  # readable without the lock; set by the first `synchronize`
        self._reset_state(None)

    def _reset_state(self, pin: Pin | EmbeddingPin | None) -> None:
        feature_count = pin.vector_length if pin else 1
        self.vectors, self._pin = GalleryVectors(feature_count), pin
        self._training_size = get_training_size(feature_count)
        self._revision = self._erasures = 0
        self._fit: IndexFit | None = None
        self._is_fit_discarded = False
        self._ecoc: Ecoc | None = None
        self._clear_caches()

    @contextmanager
    def synchronize(self) -> Iterator["GalleryIndex"]:
        """Lock the index and apply the database's changes. `gallery` and `people` read from the same snapshot."""
        with self._lock, self._store.begin_read() as connection:
            self.gallery = self._store.get_gallery_by_id(connection, self._gallery_id)
            self.gallery_name = self.gallery.name
            self.people = PeopleRepository(connection, self._store.cipher, self.gallery)
            if self.gallery.revision != self._revision:
                try:
                    with time_stage("load"):
                        self._apply_changes()
                except BaseException:
                    self._reset_state(None)
                    raise
            yield self

    def _apply_changes(self) -> None:
        gallery, pin = self.gallery, self.gallery.configuration.pin
        new_erasures = gallery.erasures - self._erasures
        self._clear_caches()
        is_same_pin = pin is self._pin or (pin and self._pin and pin.model_dump() == self._pin.model_dump())
        if not is_same_pin or gallery.revision < self._revision or new_erasures > len(gallery.last_erased):
            self._reset_state(pin)
        elif new_erasures:
            rows = [row for row in map(self.vectors.find_row, gallery.last_erased[-new_erasures:]) if row is not None]
            for row in rows:
                self.vectors.erase_row(row)
            self._update_quantized_rows(np.array(rows, np.int64))
            if self.vectors.erased_row_count > self.vectors.person_count:
                self._reset_state(pin)
        for batch in self.people.iter_vectors(self._revision):
            self._update_quantized_rows(self.vectors.upsert_people(batch))
        self._pin, self._revision, self._erasures, self._ecoc = pin, gallery.revision, gallery.erasures, None
        if new_erasures:
            self._discard_fit_if_erased()

    def _discard_fit_if_erased(self) -> None:
        """Discard a fit that may have been trained on an erased person or sample, so that no decision uses it."""
        if self._fit and self._fit.erasures != self._erasures:
            revisions = self.vectors.revisions[self.vectors.get_first_rows(self._training_size)]
            if not np.isin(np.frombuffer(self._fit.revisions, revisions.dtype), revisions).all():
                self._fit, self._is_fit_discarded = None, True

    def _update_quantized_rows(self, rows: Ints) -> None:
        if self._fit:
            self._fit.quantized.update(self.vectors, rows)

    def get_current_fit(self) -> IndexFit:
        """Return an up-to-date fit. A large gallery refits in the background and returns its previous fit meanwhile."""
        if self._fit is None or self._fit.revisions != self._get_training_revisions():
            return self._refit_model(wait=self.vectors.person_count <= self._training_size or self._is_fit_stale())
        return self._fit

    def get_recent_fit(self) -> IndexFit:
        """Return a fit that may lack the latest people, so that consecutive enrolments do not each cause a refit."""
        if self._fit is None or self._is_fit_stale():
            return self._refit_model(wait=self.vectors.person_count <= _MAX_BLOCKING_FIT_PEOPLE)
        return self._fit

    def get_recent_model(self) -> AnyModel | None:
        """Return the model of the latest fit without refitting, or None if there is none."""
        return self._fit.model if self._fit else None

    def _is_fit_stale(self) -> bool:
        trained_count = self._fit.model.person_count if self._fit else 0
        return min(self.vectors.person_count, self._training_size) >= _STALE_SIZE_RATIO * trained_count

    def compute_threshold(self, fit: IndexFit, fpir: float, candidate_count: int) -> float | None:
        """Return the threshold of `fit` for this gallery, which may have people outside the fit's training set."""
        is_larger = self.vectors.person_count > fit.model.person_count
        has_unseen_people = is_larger or fit.revisions != self._get_training_revisions()
        return fit.model.compute_threshold(fpir, candidate_count, has_unseen_people=has_unseen_people)

    def replace_discarded_fit(self) -> None:
        """Replace a discarded fit, so that the next search does not wait for a refit."""
        if self._fit is None and self._is_fit_discarded:
            self._refit_model(wait=True)

    def get_ecoc(self) -> tuple[Ints, Ecoc]:
        """Return the rows of the identities, and the classifier trained on them. There must be at least two."""
        rows = np.flatnonzero(self.vectors.roles == IDENTITY)
        if self._ecoc is None:
            with time_stage("fit"):
                numbers = self.vectors.numbers[rows].tolist()
                people = (self.people.list_samples(number, max_count=MAX_CAPTURES)[number] for number in numbers)
                frames = ([sample.vectors for sample in samples] for samples in people)
                self._ecoc = Ecoc([self.to_ratios(np.concatenate(captures)) for captures in frames])
        return rows, self._ecoc

    def to_ratios(self, vectors: Floats) -> Floats:
        """Return the indicators (frames, triangles) in the `vectors` (frames, N) of a `shape` gallery."""
        assert isinstance(self._pin, Pin)
        return np.exp(vectors[:, : len(self._pin.selection)], dtype=np.float32)

    def load_people(self, model: AnyModel, rows: Ints) -> PreparedPeople:
        """Return the people in `rows` (k,) for scoring. Only a `CohortModel` reads their samples from the database."""
        if not isinstance(model, CohortModel):
            return PooledPeople(model.metric, model.metric.project(self.vectors.get_vectors(rows)))
        numbers = self.vectors.numbers[rows].tolist()
        if missing := [number for number in numbers if number not in self._samples]:
            people = self.people.list_newest_vectors(missing, MAX_SCORED_SAMPLES)
            self._samples.update(zip(missing, people, strict=True))
            self._sample_bytes += sum(vectors.nbytes + _ARRAY_BYTES for samples in people for vectors in samples)
        prepared = model.prepare_people([self._samples[number] for number in numbers])
        if self._sample_bytes > _MAX_CACHED_SAMPLE_BYTES:
            self._clear_caches()
        return prepared

    def load_names(self, rows: Ints) -> list[str]:
        """Return the names of the people in `rows` (k,)."""
        numbers = self.vectors.numbers[rows].tolist()
        if len(self._names) > _MAX_CACHED_NAMES:
            self._names.clear()
        if missing := [number for number in numbers if number not in self._names]:
            self._names |= {person.number: person.name for person in self.people.get_by_numbers(missing)}
        return [self._names[number] for number in numbers]

    def _clear_caches(self) -> None:
        """Forget the people's names and scored samples, whose queries and decryption take half of a search."""
        self._names: dict[int, str] = {}
        self._samples: dict[int, list[Floats]] = {}
        self._sample_bytes = 0

    def _get_training_revisions(self) -> bytes:
        return self.vectors.revisions[self.vectors.get_first_rows(self._training_size)].tobytes()

    def _load_training_set(self) -> TrainingSet:
        assert self._pin
        rows = self.vectors.get_first_rows(self._training_size)
        numbers = self.vectors.numbers[rows]
        samples = self.people.list_samples(int(numbers[0]), int(numbers[-1]), max_count=MAX_CAPTURES)
        people = [[sample.vectors for sample in person_samples] for person_samples in samples.values()]
        sample_counts = [len(samples[int(number)]) for number in numbers[self.vectors.roles[rows] == IDENTITY]]
        return TrainingSet(self._pin, people, self._get_training_revisions(), self._erasures, sample_counts)

    def _refit_model(self, *, wait: bool) -> IndexFit:
        if wait or self._fit is None:
            with time_stage("fit"):
                self._fit = self._load_training_set().fit(self.vectors)
        elif not self._is_refitting:
            self._is_refitting = True
            self._executor.submit(self._refit_in_background)
        return self._fit

    def _refit_in_background(self) -> None:
        try:
            with self.synchronize():
                if self._pin is None:
                    return
                training_set, vectors = self._load_training_set(), self.vectors
                revision, previous_fit = self._revision, self._fit
            fit = training_set.fit(vectors)
            with self._lock:
                if vectors is self.vectors and previous_fit is self._fit:  # otherwise a search has made a newer fit
                    rows = np.flatnonzero((vectors.revisions > revision) | (vectors.roles == ERASED))
                    fit.quantized.update(vectors, rows[rows < vectors.row_count])
                    self._fit = fit
                    self._discard_fit_if_erased()
        except NotFoundError:
            pass
        except Exception:
            _log.exception("refitting a gallery failed, and will be retried")
        finally:
            self._is_refitting = False
