"""The OpenAPI document, and the invariants of every route in it."""

import re

import httpx
import pytest

from testkit.server_calls import get_error_code

PUBLIC_PATHS = {"/healthz", "/readyz"}


@pytest.fixture(scope="module")
def document(api):
    return api.get("/openapi.json").json()


def list_operations(document):
    """Return (method, URL that matches the path template, operation object) for every route."""
    operations = [
        (method, re.sub(r"{\w+}", "x", path), operation)
        for path, path_item in document["paths"].items()
        for method, operation in path_item.items()
    ]
    assert len(operations) > 35
    return operations


def test_every_route_rejects_unknown_query_parameter(api, document):
    for method, url, _ in list_operations(document):
        response = api.request(method, url, params={"fromat": "ply"})
        assert get_error_code(response) == (422, "invalid_request"), (method, url)
        assert "'fromat'" in response.json()["detail"], (method, url)


def test_repeated_query_parameter_is_rejected(api):
    assert get_error_code(api.get("/v1/template?format=ply&format=stl")) == (422, "invalid_request")


@pytest.mark.parametrize(
    "authorization", [None, "Bearer wrong", "Bearer rlv_wrong", "Bearer", "Basic eDp4", b"Bearer \xff"]
)
def test_every_route_except_health_checks_requires_key(server, document, authorization):
    headers = {"Authorization": authorization} if authorization else {}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as client:
        for method, url, operation in list_operations(document):
            response = client.request(method, url)
            assert bool(operation["security"]) == (url not in PUBLIC_PATHS)
            if url in PUBLIC_PATHS:
                assert response.status_code == 200
            else:
                assert get_error_code(response) == (401, "unauthorized"), (method, url)
                assert response.headers["www-authenticate"] == "Bearer"
        assert client.get("/docs").status_code == client.get("/openapi.json").status_code == 200


def test_every_route_documents_example_response_and_errors(document):
    for method, url, operation in list_operations(document):
        assert operation["description"], (method, url)
        for status, response in operation["responses"].items():
            if status == "204":
                continue
            assert response["content"], (method, url, status)
            if int(status) >= 400:
                assert list(response["content"]) == ["application/problem+json"]
                examples = response["content"]["application/problem+json"]["examples"].values()
                assert {example["value"]["status"] for example in examples} == {int(status)}
            elif media := response["content"].get("application/json"):
                assert all(schema["$ref"] for schema in media["schema"].get("anyOf", [media["schema"]])), (method, url)
                assert media["example"], (method, url)
        assert "422" in operation["responses"]
        assert (method in ("post", "put")) == ("requestBody" in operation), (method, url)


def test_references_match_component_schemas(api, document):
    references = set(re.findall(r'"\$ref":"([^"]+)"', api.get("/openapi.json").text))
    references |= {f"#/components/schemas/{name}" for name in ("StreamFrame", "StreamOptions")}  # of the WebSocket
    assert references == {f"#/components/schemas/{name}" for name in document["components"]["schemas"]}


def test_status_of_empty_request_is_documented(api, document):
    for method, url, operation in list_operations(document):
        if method != "put":  # PUT would create a gallery
            assert str(api.request(method, url).status_code) in operation["responses"], (method, url)


def test_unknown_route_and_method_return_problem_details(api):
    assert get_error_code(api.get("/v1/nothing")) == (404, "not_found")
    assert get_error_code(api.get("/v1/mesh")) == (405, "method_not_allowed")
