"""Tests of the gallery routes, through the gateway."""

import io
import json
from urllib.parse import quote

import numpy as np
import pytest

from rilievo.io.archives import write_npz
from testkit.mesh_files import add_seam
from testkit.populations import FIRST_IMPOSTOR, SmallPopulation
from testkit.server_calls import get_error_code, make_unique_name

POPULATION = SmallPopulation()
PASSPHRASE = {"X-Passphrase": b"correct horse"}


class GalleryClient:
    """Creates a gallery with a unique name, and sends requests to it."""

    def __init__(self, api, people=0, **settings):
        self.api, self.name = api, make_unique_name("gallery")
        self.url = f"/v1/galleries/{self.name}"
        assert api.put(self.url, json=settings).status_code == 201
        for person, session in np.ndindex(people, 2):
            self.enrol(f"p{person}", POPULATION.generate_npz(person, session)).raise_for_status()

    def post(self, route, data, **options):
        return self.api.post(f"{self.url}/{route}", files={"sequence": data}, **options)

    def enrol(self, name, data, role="identities", **options):
        return self.post(f"{role}/{quote(name, safe='')}/samples", data, **options)

    def identify(self, person, **params):
        return self.post("identify", POPULATION.generate_npz(person, 9), params=params).raise_for_status().json()

    def get(self, route="", **params):
        return self.api.get(self.url + route, params=params).raise_for_status().json()


@pytest.fixture(scope="module")
def populated(api):
    """A gallery of 8 identities with 2 samples each. Tests must not change it."""
    return GalleryClient(api, 8)


@pytest.mark.parametrize("matcher", ["plda", "ecoc"])
def test_identify_accepts_mated_and_rejects_non_mated_probes(api, matcher):
    gallery = GalleryClient(api, 6, matcher=matcher)
    for person in range(6):
        result = gallery.identify(person, top=3)
        assert (result["decision"], result["identity"], result["frames"]) == ("identity", f"p{person}", 4)
        scores = [candidate["score"] for candidate in result["candidates"]]
        assert scores[0] > result["threshold"]
        assert (len(scores), scores, result["candidates"][0]["votes"]) == (3, sorted(scores, reverse=True), 4)
    for person in range(10):
        result = gallery.identify(FIRST_IMPOSTOR + person)
        assert (result["decision"], result["identity"], len(result["candidates"])) == ("distractor", None, 5)
        assert "Background people" in result["detail"]


def test_threshold_increases_with_candidate_count_and_lower_fpir(populated):
    verified = populated.post("identities/p0/verify", POPULATION.generate_npz(0, 9)).json()
    default, strict = populated.identify(0), populated.identify(0, false_accept_rate=1e-4)
    assert verified["threshold"] < default["threshold"] < strict["threshold"]


def test_verify_accepts_mated_probe_and_rejects_impostor(populated):
    results = [populated.post("identities/p3/verify", POPULATION.generate_npz(person, 9)).json() for person in (3, 4)]
    decisions = [(result["decision"], result["identity"]) for result in results]
    assert decisions == [("identity", "p3"), ("distractor", None)]
    assert [candidate["identity"] for candidate in results[1]["candidates"]] == ["p3"]
    assert get_error_code(populated.post("identities/nobody/verify", POPULATION.generate_npz(0))) == (404, "not_found")


def test_identify_tolerates_outlier_frames(populated):
    vertices = POPULATION.generate_vertices(2, 9, frames=12)
    vertices[[0, 5, 6]] += np.random.default_rng(0).normal(scale=3, size=vertices[:3].shape).astype(np.float32)
    result = populated.post("identify", POPULATION.generate_npz(2, vertices=vertices)).json()
    assert result["identity"] == "p2"
    assert result["candidates"][0]["votes"] >= 9


def test_gallery_record_reports_counts_threshold_and_fnir(populated):
    record = populated.get()
    assert [record[key] for key in ("identities", "background", "samples", "source")] == [8, 0, 16, "external"]
    assert record["calibration"]["threshold"] == populated.identify(0)["threshold"]
    assert 0 <= record["calibration"]["expected_miss_rate"] < 0.1


def test_cohort_calibrates_gallery_but_never_matches(api):
    gallery = GalleryClient(api)
    empty = gallery.identify(0)
    assert (empty["decision"], empty["detail"]) == ("uncalibrated", "The gallery is empty. Enrol someone first.")
    gallery.enrol("ada", POPULATION.generate_npz(0))
    single = gallery.identify(0)
    assert (single["decision"], single["candidates"][0]["identity"]) == ("uncalibrated", "ada")
    assert "background" in single["detail"]
    for person in range(1, 5):
        gallery.enrol(f"b{person}", POPULATION.generate_npz(person), "background").raise_for_status()
    assert gallery.identify(0)["identity"] == "ada"
    other = gallery.identify(1)
    assert (other["decision"], [candidate["identity"] for candidate in other["candidates"]]) == ("distractor", ["ada"])
    assert get_error_code(gallery.enrol("b1", POPULATION.generate_npz(1))) == (409, "conflict")
    assert api.get(f"{gallery.url}/identities/b1").status_code == 404


def test_enrolment_reports_matches_with_other_identities(api):
    gallery = GalleryClient(api, 6)
    assert gallery.enrol("p1", POPULATION.generate_npz(1, 5)).json()["matches"] == []
    assert gallery.enrol("new", POPULATION.generate_npz(50)).json()["matches"] == []
    matches = gallery.enrol("alias", POPULATION.generate_npz(2, 5)).json()["matches"]
    assert [match["identity"] for match in matches] == ["p2"]


def test_signature_gives_same_decision_as_its_meshes(api):
    gallery = GalleryClient(api, 4, srr=2)
    meshes = {"sequence": POPULATION.generate_npz(1, 9)}
    signature = api.post("/v1/signatures", params={"gallery": gallery.name}, files=meshes).json()
    url, expected = f"{gallery.url}/identify", gallery.identify(1)
    assert api.post(url, files={"signature": json.dumps(signature).encode()}).json() == expected
    assert api.post(url, json=signature).json() == expected
    sparse = api.post("/v1/signatures", params={"srr": 3}, files=meshes).json()
    assert get_error_code(api.post(url, json=sparse)) == (409, "topology_mismatch")
    signature["signatures"][0][0] = -1
    assert get_error_code(api.post(url, json=signature)) == (422, "invalid_mesh")


def test_pinned_topology_accepts_uv_seams_and_rejects_other_triangles(populated):
    vertices, triangles = add_seam(POPULATION.generate_vertices(1, 9), POPULATION.triangles)
    mesh = POPULATION.generate_npz(1, vertices=vertices, triangles=triangles)
    assert populated.post("identify", mesh).json()["identity"] == "p1"
    for other in (POPULATION.triangles[::-1], POPULATION.triangles[1:], np.roll(POPULATION.triangles, 1, axis=1)):
        response = populated.post("identify", POPULATION.generate_npz(1, triangles=other))
        assert get_error_code(response) == (409, "topology_mismatch")


def test_source_and_pack_are_pinned_until_gallery_is_empty(api):
    gallery, fitter = GalleryClient(api), {"source": "image", "model": "mine", "model_sha256": "a" * 64}
    gallery.enrol("ada", POPULATION.generate_npz(0, **fitter)).raise_for_status()
    assert fitter.items() <= gallery.get().items()
    for change, message in (
        ({"source": "scan"}, "source 'image', but the capture has source 'scan'"),
        ({"source": "external"}, "the capture has source 'external'"),
        ({"model_sha256": "b" * 64}, "(aaaaaaaaaaaa), and this one by the pack 'mine' (bbbbbbbbbbbb)"),
        ({"model": "other", "model_sha256": ""}, "this one by the pack 'other'"),
    ):
        for route in ("identify", "identities/ada/verify", "identities/bob/samples"):
            result = gallery.post(route, POPULATION.generate_npz(1, **fitter | change))
            assert get_error_code(result) == (409, "source_mismatch")
            assert message in result.json()["detail"]
    mesh = POPULATION.generate_npz(0, **fitter | {"model": "renamed"})
    signature = api.post("/v1/signatures", files={"sequence": mesh}).json()
    assert api.post(f"{gallery.url}/identify", json=signature).status_code == 200
    api.delete(f"{gallery.url}/identities/ada").raise_for_status()
    assert gallery.enrol("ada", POPULATION.generate_npz(0)).status_code == 201


def test_gallery_with_samples_allows_only_matcher_and_rate_changes(api):
    gallery = GalleryClient(api, 1, srr=2)
    changed = api.put(gallery.url, json={"matcher": "ecoc", "false_accept_rate": 0.001, "srr": 2})
    assert (changed.status_code, changed.json()["matcher"]) == (200, "ecoc")
    assert gallery.identify(0)["false_accept_rate"] == 0.001
    for settings in ({"srr": 3}, {"selection": [1, 2]}):
        assert get_error_code(api.put(gallery.url, json=settings)) == (409, "conflict")


INVALID_SETTINGS = [{"srr": 2, "selection": [1]}, {"selection": [1, 1]}, {"rate": 1}, {"srr": "2"}, []]


@pytest.mark.parametrize("settings", INVALID_SETTINGS)
def test_invalid_settings_return_422_and_create_no_gallery(api, settings):
    url = f"/v1/galleries/{make_unique_name('gallery')}"
    assert get_error_code(api.put(url, json=settings)) == (422, "invalid_request")
    assert api.get(url).status_code == 404


def test_cursor_pagination_lists_each_item_once(api, populated):
    pages, cursor = [], {}
    while not pages or cursor["cursor"]:
        page = populated.get("/identities", limit=3, **cursor)
        pages.append([person["name"] for person in page["items"]])
        cursor = {"cursor": page["next"]}
    assert pages == [["p0", "p1", "p2"], ["p3", "p4", "p5"], ["p6", "p7"]]
    assert populated.get("/identities", limit=8)["next"] is None
    assert get_error_code(api.get(f"{populated.url}/identities?cursor=x")) == (422, "invalid_request")
    GalleryClient(api)
    first = api.get("/v1/galleries?limit=1").json()
    assert api.get("/v1/galleries", params={"limit": 1, "cursor": first["next"]}).json()["items"] != first["items"]


def test_erasure_removes_person_sample_and_gallery(api):
    gallery = GalleryClient(api, 5)
    assert gallery.identify(1)["identity"] == "p1"
    assert api.delete(f"{gallery.url}/identities/p1").status_code == 204
    assert {candidate["identity"] for candidate in gallery.identify(1)["candidates"]} == {"p0", "p2", "p3", "p4"}

    first, second = (sample["id"] for sample in gallery.get("/identities/p2")["samples"])
    assert api.delete(f"{gallery.url}/identities/p3/samples/{first}").status_code == 404
    assert api.delete(f"{gallery.url}/identities/p2/samples/{first}").status_code == 204
    assert gallery.identify(2)["identity"] == "p2"
    assert api.delete(f"{gallery.url}/samples/{second}").status_code == 204
    assert (gallery.get()["identities"], gallery.get()["samples"]) == (3, 6)

    assert api.delete(gallery.url).status_code == 204
    assert get_error_code(gallery.post("identify", POPULATION.generate_npz(0))) == (404, "not_found")
    assert api.put(gallery.url).json()["samples"] == 0


def test_idempotency_key_enrols_once_and_never_restores_erased_sample(api):
    gallery, options = GalleryClient(api), {"headers": {"Idempotency-Key": "one"}}
    assert len({gallery.enrol("ada", POPULATION.generate_npz(0), **options).json()["id"] for _ in range(2)}) == 1
    assert get_error_code(gallery.enrol("ada", POPULATION.generate_npz(1), **options)) == (409, "conflict")
    api.delete(f"{gallery.url}/identities/ada").raise_for_status()
    assert get_error_code(gallery.enrol("ada", POPULATION.generate_npz(0), **options)) == (409, "conflict")
    assert gallery.get()["samples"] == 0


def test_repeated_enrolment_tolerates_rounding_but_not_another_capture(api):
    gallery, options = GalleryClient(api), {"headers": {"Idempotency-Key": "one"}}
    arrays = dict(np.load(io.BytesIO(npz := POPULATION.generate_npz(0))))
    sample_id = gallery.enrol("ada", npz, **options).json()["id"]
    noise_mm = np.random.default_rng(0).normal(0, 1e-3, arrays["vertices"].shape)
    refitted = write_npz(arrays | {"vertices": arrays["vertices"] + noise_mm})
    assert gallery.enrol("ada", refitted, **options).json()["id"] == sample_id
    assert get_error_code(gallery.enrol("ada", POPULATION.generate_npz(0, 1), **options)) == (409, "conflict")


def test_names_with_special_characters_round_trip(api):
    gallery = GalleryClient(api)
    names = ["Zoë", "50% off?", "a b#c", "李", "=1+1", "'; DROP TABLE x;--", "export", "%2F"]
    for person, name in enumerate(names):
        gallery.enrol(name, POPULATION.generate_npz(person)).raise_for_status()
    gallery.enrol("Zoe\u0308", POPULATION.generate_npz(0, 1)).raise_for_status()
    assert [person["name"] for person in gallery.get("/identities")["items"]] == names
    assert [gallery.identify(person)["identity"] for person in range(len(names))] == names


def test_import_restores_export_and_rejects_invalid_backups(api, populated):
    backup = api.get(f"{populated.url}/export", headers=PASSPHRASE).raise_for_status().content
    url = f"/v1/galleries/{make_unique_name('copy')}"
    for data, headers, message in (
        (backup, {"X-Passphrase": "another horse"}, "passphrase does not decrypt"),
        (backup[:-33], PASSPHRASE, "nothing was imported"),
    ):
        assert message in api.post(f"{url}/import", files={"backup": data}, headers=headers).json()["detail"]
        assert api.get(url).status_code == 404
    assert api.post(f"{url}/import", content=backup, headers=PASSPHRASE).status_code == 201
    result = api.post(f"{url}/identify", files={"sequence": POPULATION.generate_npz(3, 9)}).json()
    assert result == populated.identify(3)
    assert get_error_code(api.post(f"{url}/import", content=backup, headers=PASSPHRASE)) == (409, "conflict")
