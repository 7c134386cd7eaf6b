"""HTTP requests whose responses are recorded from the release and compared with those of the current code."""

import hashlib
import io
from dataclasses import dataclass

import numpy as np

from testkit.server import wait_until
from tests.upgrade.inputs import create_face_pack, create_mesh, encode_arrays, load_capture, read_zip, write_zip

API_KEY = "upgrade-test-api-key"
ENCRYPTION_KEY = "upgrade-test-encryption-key"
PASSPHRASE = "upgrade-test-passphrase"
NAMES = ("ada", "Zoë O'Neil", "cy", "dee", "eli")
# In images and videos all people are warps of one face, so only meshes and scans of the impostor are rejected.
IMPOSTOR_INDEX, PROBE_INDEX = 9, 2


@dataclass(frozen=True)
class GallerySpec:
    field: str
    person_count: int
    sample_count: int = 1
    method: str | None = None  # if set, captures are fitted by /v1/faces and sent as `face_id`


GALLERIES = {
    "image-one": GallerySpec("image", 1),
    "image-two": GallerySpec("image", 2),
    "video": GallerySpec("video", 1),
    "scan": GallerySpec("scan", 2),
    "external": GallerySpec("sequence", 5, sample_count=2),
    "jdl": GallerySpec("image", 2, method="jdl"),
    "cdl": GallerySpec("image", 2, method="cdl"),
}
# Exists only as an export, so that the database fixtures need not hold the uploaded pack.
UPLOADED_PACK_GALLERY = GallerySpec("image", 2)
ENROL_JOB_GALLERY = GallerySpec("image", 2)


def upload_face_pack(api):
    api.put("/v1/models/uploaded", content=create_face_pack("uploaded", 0.97)).raise_for_status()


def post_capture(api, path, spec, person_index, capture_index, **params):
    files = {spec.field: load_capture(spec.field, person_index, capture_index)}
    if spec.method:
        face = api.post("/v1/faces", params={"method": spec.method}, files=files).raise_for_status().json()
        files, params = None, params | {"face_id": face["id"]}
    response = api.post(f"/v1/galleries/{path}", params=params, files=files)
    assert response.is_success, response.text
    return response.json()


def summarize_decision(decision):
    scores = {candidate["identity"]: candidate["score"] for candidate in decision["candidates"]}
    return {key: decision[key] for key in ("decision", "identity", "threshold")} | {"scores": scores}


def query_gallery(api, gallery, spec):
    """Return the gallery's record, and its decisions on new captures of the first person and of an impostor."""
    record = api.get(f"/v1/galleries/{gallery}").raise_for_status().json()
    results = {key: record[key] for key in ("source", "model", "model_sha256", "identities", "samples")}
    results |= {key: record["calibration"][key] for key in ("state", "prior", "threshold")}
    for label, route, person_index in (
        ("mated", "identify", 0),
        ("non_mated", "identify", IMPOSTOR_INDEX),
        ("verified", f"identities/{NAMES[0]}/verify", 0),
    ):
        results[label] = summarize_decision(post_capture(api, f"{gallery}/{route}", spec, person_index, PROBE_INDEX))
    return results


def query_with_mesh(api, gallery):
    """Return the decision on a mesh that claims the gallery's source and pack, so that nothing is fitted."""
    record, mesh = api.get(f"/v1/galleries/{gallery}").raise_for_status().json(), create_mesh(0, PROBE_INDEX)
    provenance = {key: record[key] for key in ("source", "model", "model_sha256") if record[key]}
    npz = write_zip(encode_arrays(vertices=mesh.vertices[None], triangles=mesh.faces, **provenance))
    return summarize_decision(api.post(f"/v1/galleries/{gallery}/identify", content=npz).raise_for_status().json())


def summarize_mesh(npz):
    with np.load(io.BytesIO(npz)) as arrays:
        coordinates_mm = arrays["vertices"].reshape(-1, 3)[:4599:500].ravel().tolist()
        return {"model_sha256": str(arrays["model_sha256"]), "coordinates_mm": coordinates_mm}


def query_job(api, job_id):
    """Wait until the job ends, and return its outcome."""

    def get_finished_job():
        job = api.get(f"/v1/jobs/{job_id}").raise_for_status().json()
        return job if job["expires_at"] else None

    job = wait_until(get_finished_job, "the job to finish", 180)
    assert job["errors"] == []
    response = api.get(f"/v1/jobs/{job_id}/result").raise_for_status()
    if job["kind"] == "enrol":
        return {"names": sorted(item["name"] for item in response.json()["items"])}
    if job["kind"] == "sequence":
        return summarize_mesh(response.content)
    if job["kind"] == "mesh":
        return {name: summarize_mesh(data) for name, data in read_zip(response.content).items()}
    return {name: hashlib.sha256(data).hexdigest() for name, data in read_zip(response.content).items()}


def query_stored_data(api, job_ids):
    """Return the results of all jobs and the decisions of all galleries, by name."""
    results = {f"job {name}": query_job(api, job_id) for name, job_id in job_ids.items()}
    galleries = GALLERIES | {"finished-job": ENROL_JOB_GALLERY, "queued-job": ENROL_JOB_GALLERY}
    return results | {name: query_gallery(api, name, spec) for name, spec in galleries.items()}
