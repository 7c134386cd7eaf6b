"""Playwright steps shared by the page's tests."""

import base64
import io
import os
import subprocess

import numpy as np
from PIL import Image
from playwright.sync_api import expect

_PROJECT_POINTS_SCRIPT = """async ([bounds, view, points]) => {
  const { createOrbitCamera, projectPoint } = await import("./page/geometry.js");
  const { Orbit } = await import("./page/viewer.js");
  const { clientWidth, clientHeight } = document.getElementById("mesh-view");
  const camera = createOrbitCamera(bounds, new Orbit(view), clientWidth, clientHeight);
  return points.map((point) => projectPoint(camera, point));
}"""


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def wait_until_idle(page):
    """Waits until no action is running and the last result has been drawn."""
    expect(page.locator("#progress")).to_be_hidden()
    page.evaluate("new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))")


def select_tool(page, name):
    page.locator("#tool").get_by_label(name).check()
    wait_until_idle(page)


def select_file(page, name, data):
    page.locator(".picker:visible input").set_input_files({"name": name, "mimeType": "", "buffer": data})


def fit_photo(page, photo, name="photo.jpg"):
    """Replaces the selected photo, waits until the fit is displayed, and returns the record that the page received."""
    for button in page.locator("#photo-picker .thumbnails button").all():
        button.click()
    with page.expect_response("**/v1/faces?*") as response:
        select_file(page, name, photo)
    expect(page.locator("#fit-summary")).to_be_visible()
    wait_until_idle(page)
    return response.value.json()


def read_canvas_pixels(page, selector):
    """Returns the canvas's RGBA pixels as integers of shape (height, width, 4)."""
    wait_until_idle(page)
    url = page.locator(selector).evaluate("canvas => canvas.toDataURL()")
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).convert("RGBA")).astype(int)


def project_points(page, mesh, points, **view):
    """Returns the (N, 2) positions on the Face tab's canvas of the (N, 3) `points` of `mesh`, for the orbit `view`."""
    arguments = [{"centre": mesh.bounds.mean(axis=0).tolist(), "size": mesh.extents.tolist()}, view]
    return np.array(page.evaluate(_PROJECT_POINTS_SCRIPT, [*arguments, np.array(points).tolist()]))[:, :2]


def run_curl_line(page, key, directory):
    """Runs the curl command of the page's last action in `directory`, and returns its standard output."""
    command, env = page.locator("#last-curl").text_content() + " --fail -s", os.environ | {"KEY": key, "no_proxy": "*"}
    return subprocess.run(command, shell=True, cwd=directory, env=env, capture_output=True, check=True).stdout
