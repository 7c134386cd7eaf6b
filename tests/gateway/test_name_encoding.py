"""Names in any script or Unicode normal form, and with characters that are reserved in URLs."""

import unicodedata
from urllib.parse import quote, unquote

import pytest

from rilievo.io.archives import write_zip
from testkit import server_calls
from testkit.server_calls import create_gallery, get_error_code, make_capture, make_unique_name

NAMES = ["Zoë Å", "50% ? #1", "%2F%41", "a+b&c=d;e", "한글", "علي", "🙂", " a ", "...", '=1+"<b>', "samples", "é" * 200]


def encode_nfd_and_nfc(name):
    return [quote(unicodedata.normalize(form, name), safe="") for form in ("NFD", "NFC")]


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_nfd_and_nfc_names_are_equivalent_on_every_route(api, name):
    gallery_name = name[:150] + make_unique_name("")
    (gallery_nfd, gallery_nfc), (person_nfd, person_nfc) = encode_nfd_and_nfc(gallery_name), encode_nfd_and_nfc(name)
    assert api.put(f"/v1/galleries/{gallery_nfd}").json()["name"] == gallery_name
    gallery = f"/v1/galleries/{gallery_nfc}"
    assert api.post(f"{gallery}/identities/{person_nfd}/samples", content=make_capture(0)).status_code == 201
    assert api.get(f"{gallery}/identities/{person_nfc}").json()["name"] == name
    assert [item["name"] for item in api.get(f"{gallery}/identities").json()["items"]] == [name]
    for route in ("identify", f"identities/{person_nfd}/verify"):
        assert api.post(f"{gallery}/{route}", content=make_capture(0)).json()["candidates"][0]["identity"] == name
    assert api.post(f"/v1/signatures?gallery={gallery_nfd}", content=make_capture(0)).status_code == 200
    assert api.delete(f"{gallery}/identities/{person_nfc}").status_code == 204
    assert api.delete(gallery).status_code == 204


def test_names_survive_zip_paths_and_content_disposition(api):
    gallery = create_gallery(api)
    files = {unicodedata.normalize("NFD", f"{name}/1.npz"): make_capture(0) for name in NAMES[:7]}
    job_id = server_calls.submit_job(api, write_zip(files), kind="enrol", gallery=gallery)
    assert server_calls.wait_for_job_end(api, job_id)["errors"] == []
    people = api.get(f"/v1/galleries/{gallery}/identities").json()["items"]
    assert {item["name"] for item in people} == set(NAMES[:7])
    assert {item["name"] for item in api.get(f"/v1/jobs/{job_id}/result").json()["items"]} == set(NAMES[:7])

    name = make_unique_name('a"; b=ë')
    url = f"/v1/models/{encode_nfd_and_nfc(name)[0]}"
    api.put(url, content=api.get("/v1/models/face-1").content).raise_for_status()
    disposition = api.get(url).headers["content-disposition"]
    assert unquote(disposition.removeprefix("attachment; filename*=UTF-8''")) == f"{name}.pack"
    assert disposition.count(";") == 1
    api.delete(url).raise_for_status()


@pytest.mark.parametrize(("name", "encoding"), [("Zoë 李", "utf-8"), ("Zoë", "cp437")])
def test_name_survives_zip_without_utf8_flag(api, name, encoding):
    gallery, placeholder = create_gallery(api), "x" * len(name.encode(encoding))
    archive = write_zip({f"{placeholder}/1.npz": make_capture(0)})
    archive = archive.replace(f"{placeholder}/1.npz".encode(), f"{name}/1.npz".encode(encoding))
    server_calls.wait_for_job_end(api, server_calls.submit_job(api, archive, kind="enrol", gallery=gallery))
    assert [item["name"] for item in api.get(f"/v1/galleries/{gallery}/identities").json()["items"]] == [name]


def test_names_survive_multipart_filenames(client, api, tmp_path):
    gallery, names = create_gallery(api), {'Robert "Bob" Smith', "a;b=c", "=1+1", "<b>", "Zoë 😀", "a%2Fb", "Dr. J."}
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.npz").write_bytes(make_capture(0))
    assert client.wait(client.submit_job("enrol", tmp_path, gallery=gallery)).errors == []
    assert {person.name for person in client.people(gallery)} == names


@pytest.mark.parametrize("segment", ["a%5Cb", "a%0Ab", "ab%0A", "%00", "%2E", "x" * 201, "%FF", "Zo%EB"])
def test_invalid_name_is_rejected(api, segment):
    assert get_error_code(api.put(f"/v1/galleries/{segment}")) == (422, "invalid_request")


def test_escaped_slash_does_not_match_another_route(api):
    gallery = create_gallery(api)
    api.post(f"/v1/galleries/{gallery}/identities/ada/samples", content=make_capture(0)).raise_for_status()
    assert get_error_code(api.delete(f"/v1/galleries/{gallery}%2Fidentities%2Fada")) == (422, "invalid_request")
    assert api.get(f"/v1/galleries/{gallery}/identities/ada").status_code == 200
