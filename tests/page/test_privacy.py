"""Deletion of cached fits and of displayed faces, in Chromium."""

from playwright.sync_api import expect

from testkit.page_steps import click_button, fit_photo, read_canvas_pixels, select_file, select_tool
from testkit.photos import read_sample_photo
from testkit.server import wait_until
from testkit.server_calls import create_gallery, create_key, make_uncached_photo, run_command

FIT_URL = "**/v1/faces?*"


def record_face_ids(page):
    """A set that receives the id of every face that is cached for any tab of the page's browser context."""
    face_ids = set()

    def add_face_id(response):
        if response.status == 201 and "/v1/faces" in response.url:
            face_ids.add(response.headers["location"].rpartition("/")[2])

    page.context.on("response", add_face_id)
    return face_ids


def get_cached_ids(api, face_ids):
    return {face_id for face_id in face_ids if api.get(f"/v1/faces/{face_id}").status_code != 404}


def open_tab(page, key=None):
    tab = page.context.new_page()
    tab.goto(page.url.partition("#")[0])
    if key:
        tab.get_by_label("API key").fill(key)
        click_button(tab, "Sign in")
    expect(tab.get_by_role("link", name="Gallery")).to_be_visible()
    return tab


def set_pupil_distance(page, text):
    select_tool(page, "Measure")
    field = page.get_by_label("Pupil distance")
    field.select_text()
    field.press_sequentially(text)
    field.press("Tab")


def click_forget_button(page):
    click_button(page, "Forget this face")
    expect(page.locator("#status")).to_have_text("Forget the face")


def assert_no_result(page):
    expect(page.locator("#fit-summary")).to_be_hidden()
    expect(page.locator("#distance")).to_contain_text("The average face")
    expect(page.locator("#measurements [data-name]")).to_have_count(0)
    select_tool(page, "Fit")
    for canvas in ("#overlay-view", "#depth-view"):
        assert not read_canvas_pixels(page, canvas).any()
    mesh = read_canvas_pixels(page, "#mesh-view")
    opaque_pixels = mesh[mesh[..., 3] == 255]
    assert (opaque_pixels[:, 0] - opaque_pixels[:, 2] > 30).sum() == 0


def assert_signed_out(page):
    expect(page.get_by_label("API key")).to_be_visible()
    expect(page.locator("#fit-summary")).to_be_empty()
    expect(page.locator(".picker canvas")).to_have_count(0)


def test_pupil_distance_is_reset_for_next_person_and_forget_deletes_all_fits_after_reload(open_page, api):
    page = open_page()
    face_ids = record_face_ids(page)
    set_pupil_distance(page, "70")
    assert fit_photo(page, make_uncached_photo())["scale"]["source"] == "ipd"
    assert fit_photo(page, make_uncached_photo())["scale"]["source"] == "prior"
    set_pupil_distance(page, "70")
    expect(page.locator("#fit-summary")).to_contain_text("by the pupils")
    page.reload()
    expect(page.locator("#cached-fits-notice")).to_be_visible()
    assert len(get_cached_ids(api, face_ids)) == 3
    click_forget_button(page)
    assert get_cached_ids(api, face_ids) == set()
    expect(page.locator("#delete-fits")).to_be_hidden()
    assert page.evaluate("localStorage.length") == 0


def test_forget_clears_other_tabs_and_gallery_capture(open_page, server, api):
    create_gallery(api)
    page = open_page(expected_errors=[404])  # both tabs may delete the same fit
    face_ids = record_face_ids(page)
    fit_photo(page, make_uncached_photo())
    page.get_by_role("link", name="Gallery").click()
    expect(page.locator("#capture-picker")).to_contain_text("photo.jpg")
    page.get_by_role("link", name="Face").click()
    tab = open_tab(page, server.key)
    fit_photo(tab, make_uncached_photo())
    click_forget_button(tab)
    for each_tab in (page, tab):
        assert_no_result(each_tab)
        expect(each_tab.locator(".picker canvas")).to_have_count(0)
    assert (len(face_ids), get_cached_ids(api, face_ids)) == (2, set())


def forget_during_request(page, url, start_request):
    """Click "Forget this face" while the response from `url` to `start_request()` is withheld from the page."""
    intercepted = []
    page.route(url, lambda route: intercepted.append((route, route.fetch())), times=1)
    start_request()
    route, response = wait_until(lambda: page.evaluate("true") and intercepted, "the intercepted response")[0]
    click_button(page, "Forget this face")
    route.fulfill(response=response)
    assert_no_result(page)


def test_forget_during_compare_or_fit_leaves_no_fit(open_page, api):
    page = open_page()
    face_ids = record_face_ids(page)
    fit_photo(page, make_uncached_photo())
    forget_during_request(page, "**/v1/*?*method=cdl*", lambda: click_button(page, "Compare all"))
    expect(page.locator("#methods")).to_be_hidden()
    assert (len(face_ids), get_cached_ids(api, face_ids)) == (1, set())

    forget_during_request(page, FIT_URL, lambda: select_file(page, "photo.jpg", make_uncached_photo()))
    assert (len(face_ids), get_cached_ids(api, face_ids)) == (2, set())


def test_failed_deletion_can_be_retried(open_page, api):
    page = open_page(expected_errors=[503])
    face_id = fit_photo(page, make_uncached_photo())["id"]
    page.route(f"**/v1/faces/{face_id}", lambda route: route.fulfill(status=503), times=1)
    click_button(page, "Forget this face")
    expect(page.locator("#status")).to_have_text("Forget the face: failed")
    click_forget_button(page)
    assert get_cached_ids(api, {face_id}) == set()


def test_sign_out_clears_every_tab_and_deletes_fits(open_page, server, api):
    page = open_page(expected_errors=[404])
    face_ids = record_face_ids(page)
    tab = open_tab(page, server.key)
    fit_photo(tab, make_uncached_photo())
    click_button(page, "Sign out")
    assert_signed_out(tab)
    assert_signed_out(page)
    assert (len(face_ids), get_cached_ids(api, face_ids)) == (1, set())
    assert tab.evaluate("localStorage.length + sessionStorage.length") == 0


def test_revoked_key_clears_idle_tab(open_page, local_server):
    created = create_key(local_server, "page")
    page = open_page(key=created["key"], expected_errors=[401])
    fit_photo(page, read_sample_photo())
    assert run_command("keys", "revoke", created["id"], data_dir=local_server.data_dir).returncode == 0
    assert_signed_out(page)
    expect(page.get_by_role("alert")).to_contain_text("revoked")


def test_invalid_option_or_failed_fit_clears_result(open_page):
    page = open_page(expected_errors=[503])
    fit_photo(page, read_sample_photo())
    for invalid_text in ("6e", "200"):
        set_pupil_distance(page, invalid_text)
        expect(page.get_by_role("alert")).to_contain_text("from 30 to 90 mm")
        assert_no_result(page)
        set_pupil_distance(page, "63")
        expect(page.locator("#fit-summary")).to_be_visible()
        expect(page.get_by_role("alert")).to_be_hidden()
    page.route(FIT_URL, lambda route: route.fulfill(status=503))
    page.locator("select[name=method]").select_option("cdl")
    expect(page.get_by_role("alert")).to_contain_text("503")
    assert_no_result(page)
    click_forget_button(page)
    expect(page.get_by_label("Pupil distance")).to_have_value("")
