"""The client's URL and key resolution, error translation and retries."""

import subprocess
import sys

import httpx
import pytest

from rilievo import FitWarning, errors
from rilievo.client import keywords
from rilievo.schemas import captures, faces, galleries, jobs, measurements, scans, sequences
from testkit.server import find_free_port


def build_problem(error_class, retry_after=None):
    body = {"title": error_class.title, "status": error_class.status, "code": error_class.code, "detail": "Why."}
    return httpx.Response(error_class.status, json=body, headers={"retry-after": retry_after} if retry_after else {})


def create_mock_client(connect, *outcomes, url="http://127.0.0.1:1", key="key"):
    """Return a client whose transport produces `outcomes` in order, and the list of requests that it receives."""
    requests = []

    def handle_request(request):
        requests.append(request)
        if isinstance(outcome := outcomes[len(requests) - 1], Exception):
            raise outcome
        return httpx.Response(outcome.status_code, headers=outcome.headers, content=outcome.content)

    return connect(url, key, transport=httpx.MockTransport(handle_request), retries=2), requests


@pytest.fixture(autouse=True)
def shorten_retry_delays(monkeypatch):
    monkeypatch.setattr("random.uniform", lambda *_: 0.001)


def test_enrolment_retries_share_one_idempotency_key(connect):
    success = httpx.Response(201, json={"id": "1", "frames": 1, "matches": []})
    client, requests = create_mock_client(
        connect, httpx.ReadError("reset"), build_problem(errors.OverloadedError, "1"), success
    )
    assert client.enrol("staff", "ada", sequence=b"mesh").id == "1"
    assert len({request.headers["idempotency-key"] for request in requests}) == 1
    assert [b"mesh" in request.content for request in requests] == [True] * 3


@pytest.mark.parametrize(
    ("outcome", "error", "request_count"),
    [
        (build_problem(errors.RateLimitedError, "1"), errors.RateLimitedError, 3),
        (build_problem(errors.RateLimitedError, "3600"), errors.RateLimitedError, 1),
        (build_problem(errors.UnavailableError, "1"), errors.UnavailableError, 1),
        (httpx.ReadError("reset"), errors.UnavailableError, 1),
        (httpx.ReadTimeout("slow"), errors.UnavailableError, 1),
        (httpx.Response(502, text="<html>"), errors.UnavailableError, 1),
        (httpx.Response(413, text="<html>"), errors.TooLargeError, 1),
        (httpx.Response(302, headers={"location": "/login"}), errors.RilievoError, 1),
        (httpx.Response(200, text="<html>"), errors.RilievoError, 1),
    ],
)
def test_job_submission_is_retried_only_if_rejected_before_processing(connect, outcome, error, request_count):
    client, requests = create_mock_client(connect, *[outcome] * 3)
    with pytest.raises(errors.RilievoError) as raised:
        client.submit_job("mesh", b"photo")
    assert (raised.type, len(requests)) == (error, request_count)


@pytest.mark.parametrize(("codes", "expected_code"), [(["occluded", "small_face"], "occluded"), ([], None)])
def test_fit_warning_codes_come_from_header(connect, codes, expected_code):
    headers = {"X-Fit-Warning": "Text."} | ({"X-Fit-Warning-Codes": ",".join(codes)} if codes else {})
    client, _ = create_mock_client(connect, httpx.Response(200, headers=headers))
    with pytest.warns(FitWarning, match="Text") as records:
        client.mesh_file(b"photo")
    assert [(record.message.code, record.message.codes) for record in records] == [(expected_code, codes)]


@pytest.mark.parametrize("method", ["mesh", "mesh_file", "fit", "measurements", "sequence_file", "signatures"])
def test_missing_file_raises_invalid_request_error(connect, method, tmp_path):
    client, _ = create_mock_client(connect)
    with pytest.raises(errors.InvalidRequestError, match=r"No such file or directory: .*missing\.jpg"):
        getattr(client, method)(tmp_path / "missing.jpg")


def test_unreachable_or_invalid_url_error_names_remedy(connect):
    with pytest.raises(errors.UnavailableError, match="rilievo serve"):
        connect(f"http://127.0.0.1:{find_free_port()}", "key").readiness()
    with pytest.raises(errors.SetupError, match="must look like"):
        connect("localhost:8000", "key")


def test_data_directory_key_is_sent_only_to_loopback(connect, tmp_path, monkeypatch):
    (tmp_path / "api_key").write_text("secret\n")
    monkeypatch.setenv("RILIEVO_DATA_DIR", str(tmp_path)), monkeypatch.delenv("RILIEVO_API_KEY", raising=False)
    client, requests = create_mock_client(connect, httpx.Response(200), url="http://localhost:1/behind/proxy", key=None)
    client.metrics()
    assert (requests[0].headers["authorization"], requests[0].url.path) == ("Bearer secret", "/behind/proxy/metrics")
    with pytest.raises(errors.UnauthorizedError):
        create_mock_client(connect, url="https://faces.invalid", key=None)


def test_loopback_request_ignores_http_proxy(connect, server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{find_free_port()}"), monkeypatch.setenv("no_proxy", "")
    assert connect(server.url, server.key).readiness().status == "ready"


@pytest.mark.parametrize(
    ("keyword_type", "options"),
    [
        (keywords.Fit, faces.FitOptions),
        (keywords.Mesh, faces.PhotoToMeshOptions),
        (keywords.Depth, faces.PhotoToDepthOptions),
        (keywords.Map, faces.MapOptions),
        (keywords.View, faces.ViewOptions),
        (keywords.Video, sequences.SequenceOptions),
        (keywords.ScanFit, scans.ScanOptions),
        (keywords.GallerySettings, galleries.GallerySettings),
        (keywords.Measurement, measurements.CaptureMeasurementOptions),
        (keywords.Job, jobs.JobOptions),
    ],
)
def test_typed_keywords_match_route_options(keyword_type, options):
    assert keyword_type.__annotations__.keys() - {"format"} == options.model_fields.keys() - {"format", "kind"}


def test_capture_keywords_include_all_fitting_options():
    assert captures.FittingOptions.model_fields.keys() <= keywords.Capture.__annotations__.keys()


def test_heavy_dependencies_are_imported_lazily():
    script = (
        "import sys, rilievo; assert 'httpx' not in sys.modules; from rilievo import Client; "
        "assert not {'trimesh', 'numba', 'fastapi', 'cv2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
