"""Warning codes in the gateway's headers, cached faces and jobs."""

from testkit.photos import encode_image, load_sample_image
from testkit.server_calls import submit_job, wait_for_job_end


def test_proxy_cached_face_and_job_report_the_same_warning_codes(api):
    photo = encode_image(load_sample_image().reduce(10))
    face = api.post("/v1/faces", content=photo).json()
    assert "small_face" in face["warning_codes"]
    assert api.get(f"/v1/faces/{face['id']}").json()["warning_codes"] == face["warning_codes"]
    cached_files = [api.get(f"/v1/faces/{face['id']}/{route}") for route in ("mesh", "depth", "normals", "view")]
    for response in (api.post("/v1/mesh", content=photo), *cached_files):
        assert response.headers["x-fit-warning-codes"].split(",") == face["warning_codes"]
        assert response.headers["x-fit-warning"] == " ".join(face["warnings"])
    (warning,) = wait_for_job_end(api, submit_job(api, photo, "small.jpg", kind="mesh"))["warnings"]
    assert warning["warning_codes"] == face["warning_codes"]
