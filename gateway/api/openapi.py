"""The OpenAPI document, and a Swagger UI that loads nothing from other hosts."""

from functools import cache
from importlib.resources import files
from typing import Any

import orjson
from fastapi import FastAPI, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from gateway.api.examples import build_examples
from gateway.api.guard import SECURITY_SCHEME
from gateway.api.operations import body_models
from rilievo import __version__
from rilievo.schemas.base import Problem
from rilievo.schemas.streams import StreamFrame, StreamOptions

_DESCRIPTION = """\
Depth maps and meshes from photos of faces, and identities from mesh sequences.

Press **Authorize** and paste the API key. Lengths are in millimetres (metres in GLB), and angles are in degrees.
Errors are `application/problem+json` with a stable `code`. Unknown query parameters are rejected.
A low-quality fit has warnings in its record, or in the headers `X-Fit-Warning` and `X-Fit-Warning-Codes`.
The header `X-Face-Count` has the number of faces that were detected in the photo.

`WS /v1/streams` tracks a face live, with the scope `faces`. Each binary message is one encoded image, and each reply is
a `StreamFrame`. Without an `Authorization` header, the first message must be `{"key": KEY}`. The query takes the fields
of `StreamOptions`.
"""
_EXTRA_MODELS: tuple[type[BaseModel], ...] = Problem, StreamFrame, StreamOptions
# URLs are relative, so that the page also works under a reverse proxy's path prefix.
_SWAGGER_HTML = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Rilievo API</title>
<link rel="icon" href="docs/files/favicon-32x32.png">
<link rel="stylesheet" href="docs/files/swagger-ui.css">
<div id="api"></div>
<script src="docs/files/swagger-ui-bundle.js"></script>
<script>
  SwaggerUIBundle({url: "openapi.json", dom_id: "#api", validatorUrl: null, deepLinking: true, tryItOutEnabled: true});
</script>
</html>
"""
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; frame-ancestors 'none'"
)


def add_documentation(app: FastAPI) -> None:
    """Add the routes `/openapi.json` and `/docs`."""
    get_document_json = cache(lambda: orjson.dumps(_build_document(app)))

    @app.get("/openapi.json", include_in_schema=False)
    async def get_document() -> Response:
        return Response(get_document_json(), media_type="application/json")

    @app.get("/docs", include_in_schema=False)
    async def get_page() -> Response:
        return HTMLResponse(_SWAGGER_HTML, headers={"content-security-policy": _CONTENT_SECURITY_POLICY})

    app.mount("/docs/files", StaticFiles(directory=str(files("fastapi_swagger") / "resources")))


def _build_document(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(
        title="Rilievo",
        version=__version__,
        description=_DESCRIPTION,
        routes=app.routes,
        license_info={"name": "Apache-2.0", "identifier": "Apache-2.0"},
        separate_input_output_schemas=False,
    )
    models = sorted(body_models.union(_EXTRA_MODELS), key=lambda model: model.__name__)
    ref_template = "#/components/schemas/{model}"
    _, definitions = models_json_schema([(model, "validation") for model in models], ref_template=ref_template)
    schemas = document["components"]["schemas"]
    schemas |= definitions["$defs"]
    document["components"]["securitySchemes"] = {SECURITY_SCHEME: {"type": "http", "scheme": "bearer"}}
    titles = {f"#/components/schemas/{name}": schema["title"] for name, schema in schemas.items()}
    examples = build_examples()
    for path in document["paths"].values():
        for operation in path.values():
            _drop_placeholders(operation)
            for response in operation["responses"].values():
                if content := response.get("content", {}).get("application/json"):
                    usual_schema = content["schema"].get("anyOf", [content["schema"]])[0]  # the other is for face=all
                    content["example"] = examples.get(titles[usual_schema["$ref"]])
    _move_defaults_to_descriptions(document["paths"]["/v1/jobs"]["post"])
    return document


def _move_defaults_to_descriptions(operation: dict[str, Any]) -> None:
    """Swagger UI and generated clients send every `default`, but each job kind rejects the other kinds' options."""
    for parameter in operation["parameters"]:
        if (default := parameter["schema"].pop("default", None)) is not None:
            description = f"{parameter.get('description', '')} Default: `{orjson.dumps(default).decode()}`."
            parameter["description"] = description.strip()


def _drop_placeholders(operation: dict[str, Any]) -> None:
    """Remove two incorrect FastAPI defaults: that a response may be any JSON, and that a parameter may be null."""
    for response in operation["responses"].values():
        if response.get("content", {}).get("application/json") == {"schema": {}}:
            del response["content"]["application/json"]
    for parameter in operation.get("parameters", ()):
        schema = parameter["schema"]
        if {"type": "null"} in schema.get("anyOf", ()):
            variants = [variant for variant in schema.pop("anyOf") if variant != {"type": "null"}]
            parameter["schema"] = (variants[0] if len(variants) == 1 else {"anyOf": variants}) | schema
