"""Sign-in and the Face tab, in Chromium."""

import io
import json
import re
import time

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from gateway.api import sign_in
from rilievo import Client
from rilievo.errors import UnauthorizedError
from testkit.fits import read_london_photos
from testkit.page_steps import (
    click_button,
    fit_photo,
    project_points,
    read_canvas_pixels,
    run_curl_line,
    select_file,
    select_tool,
    wait_until_idle,
)
from testkit.photos import encode_image, load_sample_image, make_blank_photo, read_sample_photo
from testkit.requirements import get_shared_path

HIGHLIGHT_RGB = (0x7F, 0xF5, 0xF0)
DISABLE_WEBGL_SCRIPT = """const get = HTMLCanvasElement.prototype.getContext;
HTMLCanvasElement.prototype.getContext = function (kind) { return kind === '2d' ? get.call(this, kind) : null; };"""
WEBCAM_SCRIPT = """window.cameraStartCount = 0;
const devices = navigator.mediaDevices ?? {}, start = devices.getUserMedia;
devices.getUserMedia = function (options) { cameraStartCount++; return start.call(this, options); };
const startTimer = setTimeout;  // The prompts of a recording are 1 to 3 s each.
window.setTimeout = (callback, delayMs) => startTimer(callback, delayMs >= 1000 && delayMs <= 3000 ? 500 : delayMs);"""
DROP_FILE_SCRIPT = """(bytes) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.jpg"));
  document.querySelector("h1").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def test_sign_in_link_works_once_and_logs_no_key(open_page, local_server):
    link = re.search(r"\S+#ticket=\w+", local_server.process.log.read_text())[0]
    page = open_page(link, key=None)
    click_button(page, "Sample")
    expect(page.locator("#fit-summary")).to_contain_text("9,050 triangles")
    (session_key,) = [value for name, value in page.evaluate("Object.entries(localStorage)") if "rilievo-key" in name]
    assert "ticket" not in page.url
    assert session_key != local_server.key
    assert not re.search(f"{session_key}|{local_server.key}", local_server.process.log.read_text())

    second_page = open_page(link, key=None, expected_errors=[401])
    expect(second_page.get_by_role("alert")).to_contain_text("has been used")
    second_page.get_by_label("API key").fill("wrong ☃")
    click_button(second_page, "Sign in")
    expect(second_page.get_by_role("alert")).to_contain_text("wrong or revoked")

    click_button(page, "Sign out")
    expect(page.get_by_label("API key")).to_be_visible()
    with local_server.create_client(session_key) as api:
        assert api.get("/v1/models").status_code == 401


def test_unissued_truncated_or_expired_ticket_is_rejected(monkeypatch):
    ticket = sign_in.Ticket()
    with pytest.raises(UnauthorizedError):
        ticket.redeem(ticket.secret.encode())
    secret, expired_time = ticket.issue().encode(), time.time() + sign_in.TICKET_TTL_S + 1
    with pytest.raises(UnauthorizedError):
        ticket.redeem(secret[:-1])
    monkeypatch.setattr(sign_in.time, "time", lambda: expired_time)
    with pytest.raises(UnauthorizedError):
        ticket.redeem(secret)


def test_page_needs_no_key_and_serves_only_static_files(server):
    with httpx.Client(base_url=server.url, trust_env=False) as anonymous_client:
        page = anonymous_client.get("/")
        assert "default-src 'none'" in page.headers["content-security-policy"]
        assert anonymous_client.get("/", headers={"if-none-match": page.headers["etag"]}).status_code == 304
        for name in ("sign_in.py", "..%2Fsign_in.py"):
            assert anonymous_client.get(f"/page/{name}").status_code == 404


def test_rendering_and_measurements_match_api_results(open_page, server):
    page = open_page()
    exif = Image.Exif()
    exif[0x0112] = 6
    record = fit_photo(page, rotated_photo := encode_image(load_sample_image().rotate(90, expand=True), exif=exif))
    with Client(server.url, server.key) as client:
        face = client.face(record["id"])
        mesh, depth = client.mesh(face), client.depth(face, view="crop", size=640)
        other_meshes = [client.mesh(client.fit(rotated_photo, method=method)) for method in ("cdl", "jdl", "reference")]

    indices = [np.linalg.norm(mesh.vertices[:, :2] - xy, axis=1).argmin() for xy in ((0, 0), (40, -20))]
    points = mesh.vertices[indices]
    renders = {"Textured": read_canvas_pixels(page, "#mesh-view")}
    for x, y in project_points(page, mesh, points).tolist():
        assert renders["Textured"][round(y), round(x), 3] == 255
        page.locator("#mesh-view").click(position={"x": x, "y": y})
    measured_mm = float(page.locator("#distance strong").text_content().split()[0])
    assert measured_mm == pytest.approx(np.linalg.norm(points[0] - points[1]), abs=1)

    for shading in ("Clay", "Wire"):
        page.locator("#shading").get_by_label(shading).check()
        renders[shading] = read_canvas_pixels(page, "#mesh-view")
    textured, clay, wireframe = (image[renders["Clay"][..., 3] == 255].mean(axis=0) for image in renders.values())
    assert (textured[0] - textured[2] > 30, abs(clay[0] - clay[2]) < 15, 20 < wireframe[3] < 200) == (True, True, True)

    page.locator("#overlay-mode").get_by_label("Clay").check()
    with_overlay = read_canvas_pixels(page, "#overlay-view")
    page.locator("#overlay-coverage").fill("0")
    photo_only = read_canvas_pixels(page, "#overlay-view")
    rows, columns = np.nonzero((with_overlay != photo_only).any(axis=2))
    on_screen = Image.fromarray(photo_only[rows.min() : rows.max(), columns.min() : columns.max(), :3].astype(np.uint8))
    in_photo = load_sample_image().crop(face.views[0].box)
    assert np.abs(np.subtract(on_screen.resize((24, 24)), in_photo.resize((24, 24)), dtype=int)).mean() < 4

    page.locator("#depth-view").hover()
    expect(page.locator("#depth-readout")).to_contain_text("mm from the camera")
    centre_mm = depth[len(depth) // 2, depth.shape[1] // 2]
    assert float(page.locator("#depth-readout").text_content().split()[0]) == pytest.approx(centre_mm, abs=3)
    ticks = [float(text.split()[0]) for text in page.locator("#depth-scale li").all_text_contents()]
    assert np.nanmin(depth) <= ticks[0] < ticks[-1] <= np.nanmax(depth)

    click_button(page, "Compare all")
    expect(page.locator("#methods figure", has_text="mm from Guided")).to_have_count(3)
    captions = page.locator("#methods figure .hint").all_inner_texts()[1:]
    expected_mm = [np.linalg.norm(other_mesh.vertices - mesh.vertices, axis=1).mean() for other_mesh in other_meshes]
    assert [float(re.search(r"([\d.]+) mm", text)[1]) for text in captions] == pytest.approx(expected_mm, abs=0.06)
    first, last = (read_canvas_pixels(page, f"#methods figure:{name}-child canvas") for name in ("first", "last"))
    assert (last[..., 3] == 255).mean() > 0.2
    assert np.ptp(first[first[..., 3] == 255, :3], axis=1).max() < 25 < np.ptp(last[..., :3], axis=2).max()  # tinted


def test_downloads_equal_output_of_their_curl_commands(open_page, server, api, tmp_path):
    page, name = open_page(expected_errors=[404]), '-it\'s "me", $(now); é.jpg'
    (tmp_path / name).write_bytes(read_sample_photo())
    record = fit_photo(page, read_sample_photo(), name)
    assert json.loads(run_curl_line(page, server.key, tmp_path))["id"] == record["id"]

    api.delete(f"/v1/faces/{record['id']}")  # as when it expires
    contents = set()
    for button in page.locator("#result button").all():
        with page.expect_download() as download:
            button.click()
        run_curl_line(page, server.key, tmp_path)
        contents.add(data := download.value.path().read_bytes())
        assert data == (tmp_path / download.value.suggested_filename).read_bytes()
    assert len(contents) == 10

    click_button(page, "Forget this face")
    expect(page.locator("#fit-summary")).to_be_hidden()
    assert api.get(f"/v1/faces/{record['id']}").status_code == 404


def test_webcam_photo_and_video_are_fitted_and_dropped_blank_photo_shows_error(open_page, server, tmp_path):
    page = open_page(expected_errors=[422], script=WEBCAM_SCRIPT)
    page.get_by_role("button", name="Webcam").evaluate("button => { button.click(); button.click(); }")
    expect(page.get_by_role("dialog")).to_be_visible()
    assert page.evaluate("cameraStartCount") == 1
    stream = page.evaluate_handle("document.querySelector('#camera video').srcObject")
    with page.expect_response("**/v1/faces?*") as response:
        click_button(page, "Take photo")
    assert response.value.json()["views"][0]["pose"]["yaw"] > 3  # as in the sample: not mirrored
    assert stream.evaluate("stream => stream.active") is False

    with page.expect_download() as download:
        click_button(page.locator("#save-last"), "Save webcam-1.jpg")
    download.value.save_as(tmp_path / download.value.suggested_filename)
    assert json.loads(run_curl_line(page, server.key, tmp_path))["id"] == response.value.json()["id"]
    click_button(page, "Remove webcam-1.jpg")
    click_button(page, "Webcam")
    with page.expect_response("**/v1/faces?*") as response:
        click_button(page, "Record a head turn")
    assert response.value.json()["views"][0]["frame"] is not None  # a key frame of a video
    expect(page.locator("#warnings summary")).to_contain_text(["The head hardly turns"])

    page.evaluate(DROP_FILE_SCRIPT, list(make_blank_photo()))
    expect(page.get_by_role("alert")).to_contain_text("shows no face")
    expect(page.locator("#fit-summary")).to_be_hidden()
    assert not read_canvas_pixels(page, "#overlay-view").any()


def test_added_photo_joins_the_fit_and_click_after_typing_downloads_new_fit(open_page):
    page = open_page(expected_errors=[422])
    fit_photo(page, read_sample_photo())
    select_file(page, "wall.jpg", make_blank_photo())
    expect(page.get_by_role("alert")).to_contain_text("Image 2 of 2 shows no face")
    with page.expect_response("**/v1/faces?*") as response:
        select_file(page, "second.jpg", encode_image(load_sample_image().rotate(8)))
    assert len(response.value.json()["views"]) == 2
    click_button(page, "Remove second.jpg")
    expect(page.locator("#photo-picker .thumbnails li")).to_have_count(1)
    wait_until_idle(page)

    select_tool(page, "Measure")
    page.get_by_label("Pupil distance").press_sequentially("70")
    with page.expect_download() as download, page.expect_response("**/v1/faces?*ipd_mm=70*") as response:
        click_button(page, "NPY")
    view = response.value.json()["views"][0]
    (left, top, right, bottom), depth_mm = view["box"], np.load(download.value.path())
    assert depth_mm.shape == (bottom - top, right - left)  # the crop that is displayed
    assert np.nanmin(depth_mm) == pytest.approx(view["pose"]["translation"][2], abs=3)


def test_messages_name_no_api_option_and_say_what_to_do(open_page):
    page = open_page(expected_errors=[401, 409, 415, "ERR_CONNECTION_REFUSED"])
    alert = page.get_by_role("alert")
    record = fit_photo(page, encode_image(load_sample_image().reduce(10)))
    warning = page.locator("#warnings [data-code=small_face]")
    expect(warning.locator("summary")).to_have_text("The face is very small in the photo. Move closer.")
    expect(warning.locator("p")).to_have_text(record["warnings"])

    select_file(page, "corrupt.mp4", b"not a video")
    expect(alert).to_contain_text("GIF file. Choose a photo or a video in a common format")
    expect(page.locator("#request-log")).to_contain_text("Send single frames as `image`.")

    fit_photo(page, *read_london_photos(0, "front"))
    select_file(page, "other.jpg", *read_london_photos(1, "front"))  # the API's error suggests check_person=false
    expect(page.locator("#photo-notice")).to_contain_text("This is someone else")
    expect(page.locator("#photo-picker .thumbnails li")).to_have_count(1)
    wait_until_idle(page)

    page.route("**/v1/**", lambda route: route.abort("connectionrefused"), times=1)
    click_button(page, "STL")
    expect(alert).to_contain_text("Check that rilievo serve is running")
    # A restart leaves the browser with a session key that the server does not know.
    page.evaluate("sessionStorage.clear(); localStorage.setItem('rilievo-key:/', 'session-of-the-last-process')")
    page.reload()
    expect(alert).to_contain_text("the server was restarted")
    expect(alert).to_contain_text("Open the link that rilievo serve printed when it last started, or paste an API key")
    expect(page.get_by_label("API key")).to_be_focused()


def test_measurements_are_listed_drawn_and_downloaded(open_page, server, api):
    page = open_page()
    fit_photo(page, read_sample_photo())
    select_tool(page, "Measure")
    expect(page.locator("#scale-note")).to_contain_text("Without it")
    page.get_by_label("Pupil distance").press_sequentially("61.5")
    with page.expect_download() as download, page.expect_response("**/v1/faces?*ipd_mm=61.5*") as response:
        click_button(page, "Download CSV")
    path = f"/v1/faces/{response.value.json()['id']}/measurements"
    assert download.value.path().read_bytes() == api.get(path, params={"format": "csv"}).content
    expect(page.locator("[data-name=interpupillary_distance] td").first).to_have_text("61.5")

    result = api.get(path).json()
    rows = page.locator("#measurements [data-name]").evaluate_all(
        "rows => rows.map((row) => [row.dataset.name, row.cells[1].textContent, row.cells[2].textContent.slice(2)])"
    )
    assert {name: [float(value), float(error)] for name, value, error in rows} == {
        name: pytest.approx([measurement["value_mm"], measurement["error_mm"]], abs=0.051)
        for name, measurement in result["measurements"].items()
    }

    before = read_canvas_pixels(page, "#mesh-view")
    page.get_by_label("Nose bridge to chin", exact=True).check()
    after = read_canvas_pixels(page, "#mesh-view")
    with Client(server.url, server.key) as client:
        mesh = client.mesh(client.face(response.value.json()["id"]), expression="neutral")
    landmarks = [result["landmarks"][name] for name in ("menton", "sellion")]
    for x, y in project_points(page, mesh, landmarks, yaw=0, pitch=0).astype(int):
        assert tuple(before[y, x, :3]) != tuple(after[y, x, :3]) == HIGHLIGHT_RGB


def test_keyboard_controls_work_on_narrow_viewport_in_dark_mode(open_page):
    page = open_page(viewport={"width": 320, "height": 640}, color_scheme="dark", reduced_motion="no-preference")
    expect(page.get_by_role("button", name="Turn")).to_have_attribute("aria-pressed", "true")

    def tab_to_element(text):
        for _ in range(25):
            page.keyboard.press("Tab")
            if text in page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent"):
                return
        pytest.fail(f"Tab never reaches {text}")

    tab_to_element("Sample")
    page.keyboard.press("Enter")
    expect(page.locator("#fit-summary")).to_be_visible()
    tab_to_element("The face in 3D")
    page.keyboard.press("Home")
    before = read_canvas_pixels(page, "#mesh-view")
    page.keyboard.press("ArrowRight")
    assert (read_canvas_pixels(page, "#mesh-view") != before).any()
    for key in ("Enter", *["Shift+ArrowUp"] * 4, "Enter"):
        page.keyboard.press(key)
    assert 15 < float(page.locator("#distance strong").text_content().split()[0]) < 50
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert np.median(Image.open(io.BytesIO(page.screenshot())).convert("L")) < 60


def test_heic_overlay_and_depth_map_render_without_webgl(open_page):
    page = open_page(script=DISABLE_WEBGL_SCRIPT)
    (heic_path,) = get_shared_path("data/formats/astronaut").glob("*.heic")  # Chromium cannot decode HEIC
    fit_photo(page, heic_path.read_bytes(), heic_path.name)
    page.locator("#overlay-mode").get_by_label("Points").check()
    wait_until_idle(page)
    red, _, blue, _ = read_canvas_pixels(page, "#overlay-view").mean(axis=(0, 1))
    assert red - blue > 15  # the photo, which the server converted
    assert (read_canvas_pixels(page, "#depth-view")[..., 3] == 255).mean() > 0.6
