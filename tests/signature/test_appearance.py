"""Tests of `features=appearance` in the gallery service, with synthetic embeddings of an uploaded network."""

import io

import numpy as np
import pytest

from rilievo.errors import ConflictError, InvalidRequestError, SourceMismatchError
from rilievo.io.archives import write_npz
from rilievo.schemas.galleries import GallerySettings, IdentifyOptions, PeopleOptions
from rilievo.schemas.models import EMBEDDING_MODEL, EMBEDDING_MODEL_SHA256
from rilievo.server.uploads import Upload
from signature_service.backups import export_gallery, import_gallery
from signature_service.captures import read_capture
from signature_service.configuration import Configuration
from testkit.populations import SmallPopulation
from tests.signature.service_helpers import open_service, parse_capture

NETWORK = {"source": "image", "model": "uploaded", "model_sha256": "c" * 64}
MESHES = parse_capture(SmallPopulation().generate_npz(0))


def generate_capture(person, session=0, **arrays):
    identity, noise = (np.random.default_rng(seed).normal(size=(1, 64)) for seed in ([person], [person, session + 1]))
    npz = write_npz({"embeddings": 3000 * (identity + 0.2 * noise), **NETWORK} | arrays)
    return read_capture([Upload("sequence", "", npz)])


@pytest.fixture
def service(tmp_path):
    with open_service(tmp_path) as service:
        service.upsert_gallery("g", GallerySettings())
        yield service


def test_uploaded_network_is_uncalibrated_until_the_gallery_has_people(service):
    service.enrol("g", "identities", "p0", generate_capture(0))
    assert service.identify("g", generate_capture(0, 1), IdentifyOptions()).decision == "uncalibrated"
    for person in range(1, 20):
        service.enrol("g", "identities", f"p{person}", generate_capture(person, source="video"))
    record = service.describe_gallery("g")
    assert (record.features, record.model_sha256, record.selection) == ("appearance", NETWORK["model_sha256"], None)
    assert (record.calibration.state, record.calibration.prior) == ("calibrated", None)
    assert service.list_pinned_packs().sha256 == [NETWORK["model_sha256"]]
    backup = io.BytesIO()
    export_gallery(service.store, "g", "a passphrase", backup)
    import_gallery(service.store, "copy", "a passphrase", backup)
    service.erase_person("copy", "identities", "p3")
    decisions = [service.identify("copy", generate_capture(person, 1), IdentifyOptions()) for person in (2, 3, 99)]
    assert [decision.identity for decision in decisions] == ["p2", None, None]


def test_search_scores_the_current_samples_of_a_person(service):
    """The built-in network's galleries score single samples, which the index caches."""

    def generate_builtin_capture(seed):
        embeddings = 0.1 * np.random.default_rng(seed).normal(size=(1, 128))
        return generate_capture(0, embeddings=embeddings, model=EMBEDDING_MODEL, model_sha256=EMBEDDING_MODEL_SHA256)

    def compute_score():
        return service.identify("g", generate_builtin_capture(1), IdentifyOptions()).candidates[0].score

    service.enrol("g", "identities", "ada", generate_builtin_capture(0))
    unrelated_score = compute_score()
    sample = service.enrol("g", "identities", "ada", generate_builtin_capture(1), check_person=False)
    assert compute_score() > unrelated_score + 1
    service.erase_sample("g", sample.id)
    assert compute_score() == unrelated_score


def test_first_capture_decides_the_features_until_the_gallery_is_empty(service):
    assert service.get_summary("g").features is None
    service.enrol("g", "identities", "ada", generate_capture(0))
    for capture in (
        MESHES,
        generate_capture(0, model_sha256="d" * 64),
        generate_capture(0, embeddings=np.ones((1, 8))),
    ):
        with pytest.raises(SourceMismatchError):
            service.identify("g", capture, IdentifyOptions())
    for settings in ({"features": "shape"}, {"srr": 2}, {"matcher": "ecoc"}):
        with pytest.raises(ConflictError, match="features"):
            service.upsert_gallery("g", GallerySettings(**settings))
    service.erase_person("g", "identities", "ada")
    service.enrol("g", "identities", "ada", MESHES)
    assert service.get_summary("g").features == "shape"


@pytest.mark.parametrize("settings", [{"features": "shape"}, {"matcher": "plda"}, {"srr": 2}, {"selection": [1]}])
def test_shape_setting_decides_the_features(service, settings):
    service.upsert_gallery("g", GallerySettings(**settings))
    assert service.get_summary("g").features == "shape"
    with pytest.raises(SourceMismatchError, match="features=shape"):
        service.enrol("g", "identities", "ada", generate_capture(0))


def test_empty_gallery_of_the_release_stays_shape():
    stored = '{"format":1,"matcher":"plda","srr":null,"selection":null,"false_accept_rate":0.01,"pin":null}'
    assert Configuration.model_validate_json(stored).features == "shape"


@pytest.mark.parametrize(
    "arrays",
    [
        {"embeddings": np.ones(8)},
        {"embeddings": np.zeros((1, 8))},
        {"embeddings": np.full((1, 8), np.nan)},
        {"embeddings": np.full((1, 8), 1e300)},
        {"embeddings": np.full((1, 8), "a")},
        {"source": "scan"},
        {"model_sha256": "c"},
    ],
)
def test_invalid_embedding_capture_is_rejected_with_the_name_of_the_array(arrays):
    with pytest.raises(InvalidRequestError, match=next(iter(arrays))):
        generate_capture(0, **arrays)


def test_q_filters_names_in_any_case_across_pages(service):
    for person, name in enumerate(["Zoë Strauß", "bo", "ZOE\u0308 B", "cy", "zoë c"]):
        service.enrol("g", "identities", name, generate_capture(person))

    def list_names(**options):
        page = service.list_people("g", "identities", PeopleOptions(**options))
        return [person.name for person in page.items], page.next

    names, cursor = list_names(q="zoË", limit=2)
    assert len(names) == 2
    assert list_names(q="zoË", limit=2, cursor=cursor) == (["zoë c"], None)
    assert list_names(q="STRAUSS") == (["Zoë Strauß"], None)
    assert list_names(q="%") == ([], None)
