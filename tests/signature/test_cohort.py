"""Tests of cohort normalisation and of `identity_mismatch`, with synthetic captures."""

import io
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from rilievo.errors import IdentityMismatchError
from rilievo.io.packs import load_builtin_pack, read_pack
from rilievo.schemas.galleries import GallerySettings, IdentifyOptions, VerifyOptions
from rilievo.server.uploads import Upload
from signature_service import enrolment
from signature_service.backups import export_gallery, import_gallery
from signature_service.captures import read_capture
from signature_service.matching.conditions import append_conditions
from signature_service.matching.fitting import fit_mismatch_model
from signature_service.matching.memory import MemoryGallery
from signature_service.priors import load_prior
from testkit.embeddings import EmbeddingPopulation
from testkit.populations import FIRST_IMPOSTOR, SmallPopulation
from tests.signature.service_helpers import open_service, parse_capture
from training.signature_cohort import CohortSettings, train_cohort_prior, write_cohort_pack
from training.signature_metrics import TrainingPerson, learn_signature_metric

POPULATION = EmbeddingPopulation()


def generate_capture(person, session=0, **conditions):
    return read_capture([Upload("sequence", "", POPULATION.generate_npz(person, session, **conditions))])


@pytest.fixture
def service(tmp_path):
    with open_service(tmp_path) as service:
        service.upsert_gallery("g", GallerySettings())
        yield service


def test_wrong_name_is_rejected_unless_check_person_is_false(service):
    service.enrol("g", "identities", "ada", generate_capture(0))
    assert service.describe_gallery("g").calibration.prior == "signature-appearance-1"
    with pytest.raises(IdentityMismatchError, match="check_person=false"):
        service.enrol("g", "identities", "ada", generate_capture(1))
    assert service.get_summary("g").samples == 1
    service.enrol("g", "identities", "ada", generate_capture(0, 1))
    service.enrol("g", "identities", "ada", generate_capture(1), check_person=False)
    assert service.get_summary("g").samples == 3


def test_only_one_of_concurrent_people_gets_a_new_name(service, monkeypatch):
    barrier, enrol_sample = Barrier(4, timeout=30), enrolment.enrol_sample

    def enrol_together(*arguments):  # each request has searched the empty gallery before any of them writes
        barrier.wait()
        return enrol_sample(*arguments)

    monkeypatch.setattr(enrolment, "enrol_sample", enrol_together)
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(service.enrol, "g", "identities", "ada", generate_capture(n)) for n in range(4)]
    assert sum(isinstance(future.exception(), IdentityMismatchError) for future in futures) == 3
    assert service.get_summary("g").samples == 1


def test_self_calibrated_gallery_rejects_wrong_name_once_it_has_mated_scores(service):
    meshes = SmallPopulation()
    for person, session in np.ndindex(40, 2):
        service.enrol("g", "identities", f"p{person}", parse_capture(meshes.generate_npz(person, session)))
    service.enrol("g", "identities", "p0", parse_capture(meshes.generate_npz(0, 2)))
    with pytest.raises(IdentityMismatchError):
        service.enrol("g", "identities", "p0", parse_capture(meshes.generate_npz(FIRST_IMPOSTOR)))


def test_samples_of_other_pose_or_low_quality_hardly_change_a_score_also_after_import(service):
    def compute_score(gallery, **conditions):
        return service.verify(gallery, "ada", generate_capture(0, 9, **conditions), VerifyOptions()).candidates[0].score

    service.enrol("g", "identities", "ada", generate_capture(0))
    score = compute_score("g")
    for session, conditions in enumerate([{"yaw": 50.0}, {"yaw": -50.0}, {"sharpness": 1.0}], 1):
        service.enrol(
            "g", "identities", "ada", generate_capture(0, session, noise_gain=4, **conditions), check_person=False
        )
    backup = io.BytesIO()
    export_gallery(service.store, "g", "a passphrase", backup)
    import_gallery(service.store, "copy", "a passphrase", backup)
    assert compute_score("copy") == compute_score("g") > 0.9 * score
    assert compute_score("g", yaw=50.0) < 0.7 * score


def test_person_under_two_names_is_reported_and_still_identified(service):
    for person in range(10):
        service.enrol("g", "identities", f"p{person}", generate_capture(person))
    assert [match.identity for match in service.enrol("g", "identities", "bo", generate_capture(3, 1)).matches] == [
        "p3"
    ]
    assert service.identify("g", generate_capture(3, 2), IdentifyOptions()).identity in ("p3", "bo")


@pytest.mark.parametrize(("is_dense", "size"), [(False, 1), (False, 2), (False, 100), (True, 10), (True, 100)])
def test_fpir_holds_in_the_cohorts_population_and_in_an_unknown_dense_group(is_dense, size):
    population = EmbeddingPopulation(is_dense_group=is_dense)
    gallery = MemoryGallery([[population.generate_embedding(person)] for person in range(size)], prior=population.prior)
    non_mated = [population.generate_embedding(FIRST_IMPOSTOR + person) for person in range(200)]
    mated = [population.generate_embedding(person, 1) for person in range(size)]
    threshold = gallery.compute_threshold(0.01)
    # At an FPIR of 1%, the probability of more than 4 false positives in 200 searches is 5%.
    assert np.sum(gallery.compute_scores(non_mated).max(axis=1) > threshold) <= 4
    assert np.mean(np.diag(gallery.compute_scores(mated)) > threshold) >= 0.97


def test_trained_pack_holds_fpir_within_a_group_and_contains_no_training_person():
    population = SmallPopulation(cluster_offset=4)

    def generate_vectors(person, session=0):
        return append_conditions(population.generate_selected_frames(person, session, frames=1), None)

    rows = [np.vstack([generate_vectors(person, session) for session in range(8)]) for person in range(60)]
    people = [TrainingPerson(vectors, {"all": vectors}, "fm"[person % 2]) for person, vectors in enumerate(rows)]
    settings = CohortSettings(lambda subset: learn_signature_metric(subset, []), 30, 10, 0.005, 0.7, 0.75, 1)
    prior = load_prior(read_pack(write_cohort_pack(train_cohort_prior(people, settings, "test"), "", {})))
    directions = prior.metric.project(np.stack([person.vectors.mean(axis=0) for person in people]))
    assert (directions @ prior.cohort.T).max() < 0.8
    gallery = MemoryGallery([[generate_vectors(person)] for person in range(100, 120, 2)], prior=prior)
    scores = gallery.compute_scores([generate_vectors(person, 1) for person in range(100, 700, 2)])
    is_accepted = scores.max(axis=1) > gallery.compute_threshold(0.01)
    assert is_accepted[:10].all()
    assert is_accepted[10:].mean() <= 0.01


def generate_shape_vectors(prior, point, yaw=0.0):
    """Return a capture (1, N + 4) that has the coordinates `point` (rank,) in the metric of `prior`."""
    features = prior.metric.centre + np.linalg.solve(prior.metric.transform.T, point)
    return append_conditions(features[None], np.array([[yaw, 0, 200, 2]]))


def generate_shape_pair(prior, cosine, norm, probe_yaw=0.0):
    """Return a frontal sample and a probe, which have this `cosine` and `norm` in the metric of `prior`."""
    first, second = norm * np.linalg.qr(np.random.default_rng(0).normal(size=(len(prior.metric.centre), 2)))[0].T
    probe = cosine * first + np.sqrt(1 - cosine**2) * second
    return generate_shape_vectors(prior, first), generate_shape_vectors(prior, probe, probe_yaw)


def is_probe_accepted(prior, sample, probe):
    gallery = MemoryGallery([[sample]], prior=prior)
    return gallery.compute_scores([probe]).item() > gallery.compute_threshold(0.01)


def test_atypical_shapes_must_match_more_closely_but_are_no_mismatch():
    prior = load_prior(load_builtin_pack("signature-image-2"))
    typical, atypical = (generate_shape_pair(prior, 0.8, gain * prior.parameters.max_norm) for gain in (0.7, 3))
    assert is_probe_accepted(prior, *typical)
    assert not is_probe_accepted(prior, *atypical)
    model = fit_mismatch_model(atypical[:1], prior)
    score = model.prepare_people([atypical[:1]]).match_probe(atypical[1]).compute_scores(model)
    assert score > model.compute_mismatch_threshold()


def test_turned_probe_needs_less_similarity_than_frontal_or_slightly_turned_one():
    prior = load_prior(load_builtin_pack("signature-image-2"))
    pairs = [generate_shape_pair(prior, 0.5, 0.7 * prior.parameters.max_norm, yaw) for yaw in (0, 15, 40, -40)]
    assert [is_probe_accepted(prior, *pair) for pair in pairs] == [False, False, True, True]
