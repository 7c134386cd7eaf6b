"""Chromium fixtures with a fake webcam. A console error or a request to another origin fails the test."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from testkit.photos import encode_image, load_sample_image
from testkit.requirements import require_or_skip

TIMEOUT_MS = 60_000
LOAD_ERROR_PATTERN = re.compile(r"Failed to load resource: (?:the server responded with a status of |net::)(\w+)")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = require_or_skip(shutil.which("chromium"), "Chromium")
    webcam = tmp_path_factory.mktemp("webcam") / "sample.mjpeg"
    webcam.write_bytes(encode_image(load_sample_image().resize((480, 480))))
    flags = ["--enable-unsafe-swiftshader", "--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    # Without a GPU, software compositing takes a third less CPU time than SwiftShader's.
    flags += ["--disable-gpu-compositing", "--disable-gpu-rasterization", "--disable-accelerated-2d-canvas"]
    flags.append(f"--use-file-for-fake-video-capture={webcam}")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium, args=flags) as instance:
        yield instance


@pytest.fixture
def open_page(browser, server):
    """Returns a function that opens a URL in a new browser context and signs in with `key`.

    Its `expected_errors` are the HTTP statuses and network errors that the test causes on purpose.
    """
    contexts, errors, request_urls = [], [], []

    def record_error(log, expected_errors):
        load_error = LOAD_ERROR_PATTERN.match(log.text)
        if log.type == "error" and not (load_error and load_error[1] in map(str, expected_errors)):
            errors.append(log.text)

    def open_url(url=server.url, *, key=server.key, expected_errors=(), script="", **options):
        options = {"viewport": {"width": 1120, "height": 720}, "reduced_motion": "reduce"} | options
        contexts.append(context := browser.new_context(**options))
        context.set_default_timeout(TIMEOUT_MS)
        context.add_init_script(script)
        context.on("console", lambda log: record_error(log, expected_errors))
        context.on("weberror", lambda event: errors.append(str(event.error)))
        context.on("request", lambda request: request_urls.append(request.url))
        page = context.new_page()
        page.goto(url)
        if key:
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_role("link", name="Gallery")).to_be_visible()
        return page

    yield open_url
    for context in contexts:
        context.close()
    assert errors == []
    assert [url for url in request_urls if not url.startswith((f"{server.url}/", f"blob:{server.url}/"))] == []
