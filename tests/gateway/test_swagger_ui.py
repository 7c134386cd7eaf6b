"""Swagger UI in a real browser: uploads, and every operation executed with only its required fields."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from testkit import clips
from testkit.captures import generate_npz, generate_scan
from testkit.photos import SAMPLE_PATH, read_sample_photo
from testkit.requirements import require_or_skip
from testkit.server_calls import create_gallery, make_face_pack, make_unique_name, wait_for_job_end

PASSPHRASE = "correct horse"
# The page discards the object that SwaggerUIBundle() returns, so store it as `window.ui`.
EXPOSE_UI_SCRIPT = """Object.defineProperty(window, "SwaggerUIBundle", {
    set(bundle) { this.bundle = bundle; },
    get() { return (config) => (window.ui = window.bundle(config)); },
});"""


def reduce_document(document, paths):
    """Return `document` with only `paths` and the schemas that they refer to.

    Swagger UI parses the whole document to open an operation, and renders all of it after each input. With all paths
    loaded, that takes seconds for each operation.
    """
    schemas, pending = {}, [paths]
    while pending:
        for name in set(re.findall(r'#/components/schemas/([^"]+)', json.dumps(pending.pop()))) - schemas.keys():
            schemas[name] = document["components"]["schemas"][name]
            pending.append(schemas[name])
    components, info = document["components"] | {"schemas": schemas}, document["info"] | {"description": ""}
    return document | {"info": info, "paths": paths, "tags": [], "components": components}


class SwaggerPage:
    """The /docs page, authorized with `server.key`. It records the URLs that it requests and its console errors."""

    def __init__(self, page, server, document, upload_directory=None):
        self.page, self.document, self.upload_directory = page, document, upload_directory
        operations = [operation for path_item in document["paths"].values() for operation in path_item.values()]
        self.operations = {operation["operationId"]: operation for operation in operations}
        self.executed_ids, self.request_urls, self.console_errors = set(), [], []
        page.set_default_timeout(60_000)
        page.add_init_script(EXPOSE_UI_SCRIPT)
        page.on("request", lambda request: self.request_urls.append(request.url))
        page.on("console", lambda message: message.type == "error" and self.console_errors.append(message.text))
        page.goto(f"{server.url}/docs")
        page.locator("button.authorize").first.click()
        page.locator(".modal-ux input").fill(server.key)
        page.locator(".modal-ux button.authorize").click()
        page.locator(".modal-ux .btn-done").click()

    def isolate_operation(self, operation):
        """Load a copy of the document that has only the request of `operation`."""
        paths = {
            path: {method: operation | {"responses": {}}}
            for path, path_item in self.document["paths"].items()
            for method in path_item
            if path_item[method] is operation
        }
        document = json.dumps(reduce_document(self.document, paths))
        self.page.evaluate("(text) => { ui.specActions.updateJsonSpec(JSON.parse(text)); }", document)

    def execute(self, operation_id, upload=None, **parameters):
        """Fill `parameters` and the file field `upload`, a (field, bytes) pair, and return the 2xx response."""
        self.isolate_operation(self.operations[operation_id])
        form = self.page.locator(f".opblock[id$='-{operation_id}']")
        form.locator(".opblock-summary-control").dispatch_event("click")
        # The button appears before the operation is resolved, and a click then sends no request.
        form.locator(".parameters-container").wait_for(state="attached")
        for name, value in parameters.items():
            row = form.locator(f"tr[data-param-name='{name}']")
            row.locator("select, input").first.wait_for(state="attached")
            if row.locator("select").count():
                row.locator("select").select_option(value)
            else:
                row.locator("input").fill(value)
                row.locator("input").blur()  # the input is debounced
        if upload:
            field, data = upload
            path = self.upload_directory / ("ada.npz" if data.startswith(b"PK") else "ada")
            path.write_bytes(data)  # Playwright takes seconds to pass a pack to the browser from memory
            form.locator(f"tr[data-property-name={field}] input[type=file]").set_input_files(path)
        with self.page.expect_response(lambda event: event.request.resource_type == "fetch") as response:
            form.locator("button.execute").dispatch_event("click")
        assert response.value.ok, (operation_id, response.value.url, response.value.text())
        response.value.finished()
        form.locator(".opblock-summary-control").dispatch_event("click")
        self.executed_ids.add(operation_id)
        return response.value


@pytest.fixture(scope="module")
def browser():
    chromium = require_or_skip(shutil.which("chromium"), "Chromium")
    flags = ["--disable-gpu"]  # otherwise an emulated GPU renders the animations, which is slow
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as instance:
        yield instance


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture
def swagger(page, local_server, api, tmp_path):
    """The page with no operation loaded. Its `execute` loads one at a time."""
    document = api.get("/openapi.json").json()
    page.route("**/openapi.json", lambda route: route.fulfill(json=reduce_document(document, {})), times=1)
    return SwaggerPage(page, local_server, document, tmp_path)


def test_uploads_succeed_without_external_requests(page, local_server, api):
    """This test uses the whole document, as served."""
    swagger = SwaggerPage(page, local_server, api.get("/openapi.json").json())
    face_form = swagger.page.locator("#operations-Faces-fit_face")
    face_form.locator(".opblock-summary-control").click()
    file_inputs = face_form.locator("tr[data-property-name=image] input[type=file]")
    for file_count in (1, 2):
        if file_inputs.count() < file_count:
            face_form.locator(".json-schema-form-item-add").click()
        expect(file_inputs).to_have_count(file_count)
        file_inputs.last.set_input_files(SAMPLE_PATH)
    with page.expect_response("**/v1/**") as response:
        face_form.locator("button.execute").click()
    assert len(response.value.json()["views"]) == 2
    assert [url for url in swagger.request_urls if not url.startswith((local_server.url, "data:", "blob:"))] == []
    assert swagger.console_errors == []


def execute_face_operations(swagger):
    photo = ("image", read_sample_photo())
    swagger.execute("photo_to_mesh", photo)
    swagger.execute("photo_to_depth", photo)
    swagger.execute("photo_to_normals", photo)
    swagger.execute("photo_to_preview", photo)
    swagger.execute("measure_face", photo)
    face_id = swagger.execute("fit_face", photo).json()["id"]
    for operation_id in ("get_face", "get_mesh", "get_depth", "get_normals", "get_view", "get_measurements"):
        swagger.execute(operation_id, face_id=face_id)
    swagger.execute("delete_face", face_id=face_id)
    swagger.execute("video_to_sequence", ("video", clips.encode_video(clips.generate_moving_frames(3))))
    swagger.execute("scan_to_mesh", ("scan", generate_scan(0)))


def execute_gallery_operations(swagger, api):
    gallery, capture = make_unique_name("gallery"), ("sequence", generate_npz(0))
    swagger.execute("put_gallery", gallery=gallery)
    for role, noun, person_index in (("identities", "identity", 0), ("background", "background_person", 1)):
        person = {"gallery": gallery, "name": noun}
        swagger.execute(f"enrol_{noun}", ("sequence", generate_npz(person_index)), **person)
        second_capture = generate_npz(person_index, capture_index=1)
        sample = api.post(f"/v1/galleries/{gallery}/{role}/{noun}/samples", content=second_capture)
        swagger.execute(f"erase_{noun}_sample", sample_id=sample.json()["id"], **person)
        swagger.execute(f"list_{role}", gallery=gallery)
        swagger.execute(f"get_{noun}", **person)
    swagger.execute("make_signatures", capture)
    swagger.execute("identify", capture, gallery=gallery)
    swagger.execute("verify", capture, gallery=gallery, name="identity")
    swagger.execute("get_gallery", gallery=gallery)

    header = {"X-Passphrase": PASSPHRASE}
    swagger.execute("export_gallery", gallery=gallery, **header)
    backup = api.get(f"/v1/galleries/{gallery}/export", headers=header).content
    swagger.execute("import_gallery", ("backup", backup), gallery=(restored := make_unique_name("restored")), **header)
    swagger.execute("delete_gallery", gallery=restored)

    sample = api.post(f"/v1/galleries/{gallery}/identities/identity/samples", content=generate_npz(0, capture_index=2))
    swagger.execute("erase_sample", gallery=gallery, sample_id=sample.json()["id"])
    for noun in ("identity", "background_person"):
        swagger.execute(f"erase_{noun}", gallery=gallery, name=noun)


def execute_job_operations(swagger, api):
    photo, video = read_sample_photo(), clips.encode_video(clips.generate_moving_frames(3))
    for data, parameters in (
        (photo, {"kind": "mesh"}),
        (photo, {"kind": "depth"}),
        (video, {"kind": "sequence"}),
        (generate_npz(0), {"kind": "enrol", "gallery": create_gallery(api)}),
    ):
        job_id = swagger.execute("submit_job", ("input", data), **parameters).json()["id"]
        assert wait_for_job_end(api, job_id)["errors"] == []
    for operation_id in ("get_job", "get_job_result", "delete_job"):
        swagger.execute(operation_id, job_id=job_id)


def test_every_operation_succeeds_with_only_required_fields(swagger, api):
    execute_face_operations(swagger)
    execute_gallery_operations(swagger, api)
    execute_job_operations(swagger, api)
    swagger.execute("put_model", ("pack", make_face_pack("custom")), name=(pack_name := make_unique_name("pack")))
    for operation_id in ("get_model", "delete_model"):
        swagger.execute(operation_id, name=pack_name)
    for operation_id, operation in swagger.operations.items():
        has_required_parameter = any(parameter["required"] for parameter in operation.get("parameters", ()))
        if not has_required_parameter and "requestBody" not in operation:
            swagger.execute(operation_id)
    assert swagger.executed_ids == set(swagger.operations)


def test_any_single_capture_field_can_be_filled(swagger, api):
    gallery = create_gallery(api)
    api.post(f"/v1/galleries/{gallery}/identities/ada/samples", content=generate_npz(0)).raise_for_status()
    signature = api.post("/v1/signatures", params={"gallery": gallery}, content=generate_npz(0)).content
    decision = swagger.execute("identify", ("signature", signature), gallery=gallery).json()
    assert decision["candidates"][0]["identity"] == "ada"
    for operation_id, field, data in (
        ("enrol_identity", "image", read_sample_photo()),
        ("enrol_background_person", "video", clips.encode_video(clips.generate_moving_frames(3))),
    ):
        gallery = create_gallery(api)
        swagger.execute(operation_id, (field, data), gallery=gallery, name="ada")
        assert api.get(f"/v1/galleries/{gallery}").json()["source"] == field
