"""The rigged head in Chromium: the page's sliders, playback and live mode, and three.js."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from rilievo.schemas.blendshapes import BLENDSHAPE_NAMES
from testkit.gltf import read_accessor, read_document
from testkit.page_steps import click_button, fit_photo, read_canvas_pixels, select_tool
from testkit.photos import read_sample_photo
from testkit.requirements import get_shared_path, require_or_skip

THREE_JS_HTML = """<script type="importmap">{"imports": {"three": "./build/three.module.js"}}</script>"""
# Returns each mesh's target names, and the height of the skin's chin at each of `times`.
PLAY_IN_THREE_JS_SCRIPT = """async (times) => {
  const { AnimationMixer, Vector3 } = await import("three");
  const { GLTFLoader } = await import("./examples/jsm/loaders/GLTFLoader.js");
  const { scene, animations } = await new GLTFLoader().loadAsync("sequence.glb");
  const names = {}, skin = scene.getObjectByName("skin"), mixer = new AnimationMixer(scene);
  scene.traverse((node) => node.isMesh && (names[node.name] = Object.keys(node.morphTargetDictionary)));
  const jawTarget = skin.geometry.morphAttributes.position[skin.morphTargetDictionary.jawOpen];
  const descents = Array.from({ length: jawTarget.count }, (_, index) => jawTarget.getY(index));
  const chin = descents.indexOf(Math.min(...descents));
  mixer.clipAction(animations[0]).play();
  const heights = times.map((time) => (mixer.setTime(time), skin.getVertexPosition(chin, new Vector3()).y));
  return { names, heights, hasTexture: Boolean(skin.material.map) };
}"""


def read_speech_video():
    return sorted(get_shared_path("data/videos/grid").glob("*.mpg"))[0].read_bytes()


def count_changed_pixels(before, after):
    """Return the number of changed pixels in the left and in the right half of the image."""
    return [half.sum() for half in np.array_split(np.abs(after - before).max(axis=2) > 40, 2, axis=1)]


def test_sliders_and_webcam_drive_the_head(open_page):
    page = open_page()
    fit_photo(page, read_sample_photo())
    face_area = (read_canvas_pixels(page, "#mesh-view")[..., 3] > 0).sum()
    with page.expect_response("**/mesh?*region=head*"):
        select_tool(page, "Animate")
    slider_names = page.locator("#blendshapes input").evaluate_all("sliders => sliders.map(({ name }) => name)")
    assert sorted(slider_names) == sorted(BLENDSHAPE_NAMES)
    click_button(page, "Smile")
    expect(page.get_by_label("mouth smile right")).to_have_value("0.8")
    click_button(page, "Neutral")
    for _ in range(4):  # from the default yaw to a frontal view
        page.locator("#mesh-view").press("ArrowRight")
    neutral = read_canvas_pixels(page, "#mesh-view")
    assert (neutral[..., 3] > 0).sum() != face_area
    page.get_by_label("eye blink left").fill("1")
    in_left_half, in_right_half = count_changed_pixels(neutral, read_canvas_pixels(page, "#mesh-view"))
    assert (in_left_half, in_right_half > 50) == (0, True)  # the subject's left

    with page.expect_websocket() as socket:
        click_button(page, "Live webcam")
    assert "?" not in socket.value.url
    page.wait_for_function("() => document.querySelector('#blendshapes input').valueAsNumber < 0.5")
    stream = page.evaluate_handle("document.querySelector('#live-preview video').srcObject")
    with socket.value.expect_event("close"):
        select_tool(page, "Fit")
    assert stream.evaluate("stream => stream.active") is False


def test_selfie_video_is_fitted_and_played(open_page):
    page = open_page()
    fit_photo(page, read_speech_video(), "selfie.mpg")
    select_tool(page, "Animate")
    click_button(page, "Play the video")
    for condition in ("> 0.1", "< 0.05"):
        page.wait_for_function(f"() => document.querySelector('[name=jawOpen]').valueAsNumber {condition}")


def test_three_js_imports_head_and_plays_sequence(browser, api):
    node = require_or_skip(shutil.which("node"), "Node")
    resolved = subprocess.run([node, "-p", "require.resolve('three')"], capture_output=True, text=True).stdout
    three_directory = Path(require_or_skip(resolved.strip(), "npm's three on NODE_PATH")).parents[1]
    files = {"video": read_speech_video()}
    glb = api.post("/v1/sequences?format=glb&region=head", files=files).raise_for_status().content
    times, jaw_open = read_jaw_track(glb)

    with browser.new_context() as context:
        context.route("**/*", lambda route: route.fulfill(path=three_directory / route.request.url.split("/", 3)[3]))
        context.route("**/index.html", lambda route: route.fulfill(body=THREE_JS_HTML, content_type="text/html"))
        context.route("**/sequence.glb", lambda route: route.fulfill(body=glb))
        page = context.new_page()
        page.goto("http://localhost/index.html")
        result = page.evaluate(PLAY_IN_THREE_JS_SCRIPT, times[:-1].tolist())
    mesh_names = ("skin", "eye_left", "eye_right", "teeth_upper", "teeth_lower")
    assert (result["names"], result["hasTexture"]) == ({name: list(BLENDSHAPE_NAMES) for name in mesh_names}, True)
    assert np.corrcoef(result["heights"], jaw_open[:-1])[0, 1] < -0.7


def read_jaw_track(glb):
    """Return the keyframe times of a sequence's GLB, and the weight of jawOpen at each."""
    document = read_document(glb)
    (animation,) = document["animations"]
    channel = next(channel for channel in animation["channels"] if channel["target"]["path"] == "weights")
    sampler = animation["samplers"][channel["sampler"]]
    times, weights = (read_accessor(glb, document, sampler[key]).ravel() for key in ("input", "output"))
    return times, weights.reshape(len(times), -1)[:, BLENDSHAPE_NAMES.index("jawOpen")]
