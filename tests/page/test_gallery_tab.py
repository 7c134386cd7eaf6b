"""The Gallery tab, in Chromium."""

import io
import json

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from testkit.captures import IMPOSTOR, generate_npz, generate_scan
from testkit.fits import read_london_photos
from testkit.page_steps import click_button, fit_photo, read_canvas_pixels, run_curl_line, select_file, wait_until_idle
from testkit.photos import encode_image, load_sample_image, read_sample_photo
from testkit.server import wait_until
from testkit.server_calls import make_unique_name

MARKUP = "<img src=x onerror=alert(1)>"


def create_gallery(page, name):
    page.get_by_role("link", name="Gallery", exact=True).click()
    page.get_by_label("New gallery's name").fill(name)
    click_button(page, "Create")
    expect(page.locator("#gallery-list [aria-current=true]")).to_contain_text(name)
    wait_until_idle(page)


def enrol_capture(page, name):
    page.get_by_label("Person's name").fill(name)
    click_button(page, "Enrol")
    wait_until_idle(page)


def test_create_enrol_identify_and_erase_render_markup_in_names_as_text(open_page, server, api, tmp_path):
    page, gallery_name = open_page(), make_unique_name("<b>it's #1? 100%")
    create_gallery(page, gallery_name)
    select_file(page, "first.npz", generate_npz(0))
    enrol_capture(page, MARKUP)
    expect(page.locator("#decision-banner h3")).to_have_text(f"Enrolled {MARKUP}")
    expect(page.locator("#identity-list bdi")).to_have_text([MARKUP])
    command = page.locator("#last-curl").text_content()
    path = command.split(server.url)[1].partition("/identities")[0].replace("'\\''", "'")
    for person in range(1, 7):
        api.post(f"{path}/identities/p{person}/samples", files={"sequence": generate_npz(person)}).raise_for_status()

    (tmp_path / "again.npz").write_bytes(generate_npz(0, capture_index=1))
    select_file(page, "again.npz", generate_npz(0, capture_index=1))
    click_button(page, "Identify")
    expect(page.locator("#decision-banner h3")).to_have_text(f"This is {MARKUP}")
    decision = json.loads(run_curl_line(page, server.key, tmp_path))
    expect(page.locator("#scores bdi")).to_have_text([candidate["identity"] for candidate in decision["candidates"]])
    expect(page.locator("#scores .threshold")).to_have_text(f"threshold {decision['threshold']:.2f}")
    selectors = (".score-bar i >> nth=0", ".score-bar i >> nth=1", ".threshold")
    best, second, threshold = (page.locator(selector).bounding_box() for selector in selectors)
    assert second["x"] + second["width"] < threshold["x"] + threshold["width"] / 2 < best["x"] + best["width"]
    pixels = read_canvas_pixels(page, "#signature-view")
    assert 0.005 < (pixels[..., 2] - pixels[..., 0] > 60).sum() / (pixels[..., 3] == 255).sum() < 0.2
    assert page.locator("main img, main b").count() == 0

    select_file(page, "impostor.npz", generate_npz(IMPOSTOR))
    click_button(page, "Identify")
    expect(page.locator("#decision-banner h3")).to_have_text("Nobody in this gallery")
    wait_until_idle(page)
    enrol_capture(page, "..")
    expect(page.get_by_role("alert")).to_contain_text("Invalid name")
    page.keyboard.press("Escape")

    for button_name, identity_count in (("Cancel", 7), ("Erase", 6)):
        click_button(page, f"Erase {MARKUP}")
        expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
        click_button(page.get_by_role("dialog"), button_name)
        expect(page.get_by_role("button", name=f"Erase {MARKUP}")).to_have_count(identity_count - 6)
        assert api.get(path).json()["identities"] == identity_count
    click_button(page, "Erase this gallery")
    click_button(page.get_by_role("dialog"), "Erase")
    expect(page.locator("#gallery-list")).not_to_contain_text(gallery_name)
    assert api.get(path).status_code == 404


def test_first_identity_is_enrolled_and_identified_from_photos(open_page):
    page = open_page(expected_errors=[409])
    fit_photo(page, read_sample_photo())
    create_gallery(page, make_unique_name("first"))
    enrol_capture(page, "Sam")
    expect(page.locator("#identity-list bdi")).to_have_text(["Sam"])

    expect(page.locator("#gallery-list [aria-current=true]")).to_contain_text("appearance · 1 person")

    select_file(page, "again.jpg", encode_image(load_sample_image().rotate(5)))
    click_button(page, "Identify")
    expect(page.locator("#decision-banner h3")).to_have_text("This is Sam")
    pixels = read_canvas_pixels(page, "#signature-view")
    assert np.median((pixels[..., 0] - pixels[..., 2])[pixels[..., 3] == 255]) > 20  # Textured, so not the template.

    select_file(page, "meshes.npz", generate_npz(0))
    click_button(page, "Identify")
    expect(page.get_by_role("alert")).to_contain_text("Different kind of captureThis gallery takes only")


def test_rejected_identity_can_be_enrolled_anyway(open_page):
    page = open_page(expected_errors=[409])
    create_gallery(page, make_unique_name("anyway"))
    select_file(page, "sam.jpg", read_sample_photo())
    enrol_capture(page, "Sam")
    select_file(page, "other.jpg", *read_london_photos(1, "front"))
    enrol_capture(page, "Sam")
    expect(page.locator("#calibration")).to_contain_text("1 sample,")
    expect(page.locator("#decision-banner h3")).to_have_text("Not the same person")
    click_button(page, "Enrol anyway")
    expect(page.locator("#calibration")).to_contain_text("2 samples,")
    expect(page.locator("#decision-banner h3")).to_have_text("Enrolled Sam")
    expect(page.locator("#last-curl")).to_contain_text("check_person=false")


def test_people_are_sorted_searched_and_edited_and_selection_survives_reload(open_page, api):
    page, gallery_name = open_page(), make_unique_name("zoo")
    path = f"/v1/galleries/{gallery_name}/identities"
    create_gallery(page, make_unique_name("aaa"))
    create_gallery(page, gallery_name)
    withheld_routes = []
    page.route("**/samples*", lambda route: withheld_routes.append(route), times=1)
    for person, name in enumerate(("Émile 10", "zoe")):  # the second click comes while the first is in flight
        select_file(page, f"{person}.npz", generate_npz(person))
        page.get_by_label("Person's name").fill(name)
        page.get_by_role("button", name="Enrol").dblclick()
    wait_until(lambda: page.evaluate("true") and withheld_routes, "the first enrolment")[0].continue_()
    expect(page.locator("#identity-list bdi")).to_have_count(2)
    for person, capture_index, name in ((2, 0, "emile 9"), (1, 1, "zoe")):
        api.post(f"{path}/{name}/samples", files={"sequence": generate_npz(person, capture_index)}).raise_for_status()

    page.route("**/identities?*", lambda route: route.continue_(url=route.request.url.replace("limit=1000", "limit=2")))
    page.reload()
    page.get_by_role("button", name="Show more").evaluate("button => { button.click(); button.click(); }")
    wait_until_idle(page)
    expect(page.locator("#gallery-list [aria-current=true]")).to_contain_text(gallery_name)
    expect(page.locator("#identity-list bdi")).to_have_text(["emile 9", "Émile 10", "zoe"])
    expect(page.locator("#calibration")).to_contain_text("4 samples, compared by shape")
    page.get_by_label("Search by name").fill("ZO")
    expect(page.locator("#identity-list bdi")).to_have_text(["zoe"])
    page.locator("#identity-list summary").click()
    click_button(page, "Erase sample 2 of zoe")
    click_button(page.get_by_role("dialog"), "Erase")
    expect(page.locator("#calibration")).to_contain_text("3 samples")
    assert len(api.get(f"{path}/zoe").json()["samples"]) == 1


def test_group_is_named_in_one_scene_and_its_faces_are_picked_by_clicking(open_page, api):
    page, gallery_name = open_page(expected_errors=[409, 422]), make_unique_name("team")
    portraits = [read_london_photos(person, "front")[0] for person in range(3)]
    group_image = Image.new("RGB", (1200, 500), "grey")
    for portrait, side_px, left in zip(portraits, (360, 500, 420), (0, 330, 780), strict=True):  # faces 2, 0 and 1
        group_image.paste(Image.open(io.BytesIO(portrait)).resize((side_px, side_px)), (left, 0))
    api.put(path := f"/v1/galleries/{gallery_name}").raise_for_status()
    for name, portrait in (("Ada", portraits[0]), (MARKUP, portraits[1])):
        api.post(f"{path}/identities/{name}/samples", files={"image": portrait}).raise_for_status()

    fit_photo(page, encode_image(group_image))
    page.get_by_label("Names from").select_option(gallery_name)
    expect(page.locator("#group-faces bdi")).to_have_text([MARKUP, "Face 1", "Ada"])
    pixels, canvas = read_canvas_pixels(page, "#mesh-view"), page.locator("#mesh-view")
    chin_positions = []
    for name in ("Ada", MARKUP, "Face 1"):
        label, origin = page.locator("#face .scene-labels > span", has_text=name).bounding_box(), canvas.bounding_box()
        x, y = round(label["x"] + label["width"] / 2 - origin["x"]), round(label["y"] - origin["y"]) - 25
        assert pixels[y, x, 3] == 255
        chin_positions.append({"x": x, "y": y})
    assert chin_positions[0]["x"] < chin_positions[1]["x"] < chin_positions[2]["x"]
    assert page.evaluate("localStorage.length") == 1  # only the open face is cached

    def get_picked_box(locator, position):
        with page.expect_response("**/v1/faces?*") as response:
            locator.click(position=position, force=True)
        wait_until_idle(page)
        return response.value.json()["views"][0]["box"]

    assert get_picked_box(canvas, chin_positions[0])[2] < 330
    expect(page.locator("#face-picker select")).to_have_value("2")
    photo = page.locator("#face-picker canvas")
    scale = photo.bounding_box()["width"] / group_image.width
    assert get_picked_box(photo, {"x": 990 * scale, "y": 210 * scale})[0] > 830
    assert "face=1" in page.locator("#last-curl").text_content()  # the page and the API count alike
    expect(page.locator("#face-picker [aria-pressed=true]")).to_have_accessible_name("Face 1")

    page.get_by_role("link", name="Gallery", exact=True).click()
    enrol_capture(page, "Bo")
    expect(page.get_by_role("alert")).to_contain_text("shows several faces. Choose one of them")
    click_button(page.locator("#capture-faces"), "Face 1")
    enrol_capture(page, "Ada")
    expect(page.locator("#decision-banner")).to_contain_text("someone other than the person who has that name")
    enrol_capture(page, "Bo")
    click_button(page, "Identify")
    expect(page.locator("#decision-banner h3")).to_have_text("3 of 3 faces recognised")
    expect(page.locator("#decision-faces bdi")).to_have_text([MARKUP, "Bo", "Ada"])
    page.locator("#decision-faces button").last.click()
    expect(page.locator("#scores bdi").first).to_have_text("Ada")
    assert page.locator("main img").count() == 0

    page.get_by_role("link", name="Face", exact=True).click()
    click_button(page, "Forget this face")
    wait_until_idle(page)
    expect(page.locator(":is(.group-photo, .face-list, .scene-labels) > *")).to_have_count(0)


def test_raw_scan_is_recognised_by_its_content(open_page):
    page = open_page(expected_errors=[400, 422])
    create_gallery(page, make_unique_name("scans"))
    select_file(page, "head.ply", generate_scan(0))
    enrol_capture(page, "Sam")
    expect(page.locator("#calibration")).to_contain_text("from scans")
