"""Usage: python check_server.py URL PATH. Requests a photo, a video, a head and a gallery from the server at URL.

It writes the photo's mesh to PATH. It imports nothing from the checkout, so it checks the installation that runs it.
"""

import io
import sys
from pathlib import Path

import av
import httpx
import trimesh
from PIL import Image, ImageOps

from rilievo import Client
from rilievo.sample import SAMPLE_PATH

FRAME_COUNT = 4


def encode_video(image):
    with av.open(video := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate=30, width=image.width, height=image.height, bit_rate=8_000_000)
        for angle in range(FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_image(image.rotate(angle))))
        container.mux(stream.encode())
    return video.getvalue()


def check_page(url):
    for path in ("/", "/page/app.js", "/page/sample.jpg", "/docs"):
        httpx.get(url + path, trust_env=False).raise_for_status()


def check_video(client, image):
    assert client.sequence(encode_video(image)).found.tolist() == [True] * FRAME_COUNT


def check_head(client):
    glb = client.mesh_file(SAMPLE_PATH, region="head", blendshapes=True).data
    parts = trimesh.load_scene(io.BytesIO(glb), "glb").geometry
    assert set(parts) == {"skin", "eye_left", "eye_right", "teeth_upper", "teeth_lower"}, list(parts)
    assert b"eyeBlinkLeft" in glb


def check_gallery(client, image):
    """Return the gallery's features, which are `appearance` if the server has the embedding weights."""
    client.create_gallery("staff")
    client.enrol("staff", "ada", image=SAMPLE_PATH)
    decision = client.identify("staff", image=image)
    assert decision.identity == "ada", decision
    return client.gallery("staff").features


def main(url, mesh_path):
    with Image.open(SAMPLE_PATH) as sample:
        image = ImageOps.fit(sample, (640, 640))
    check_page(url)
    with Client(url) as client:
        Path(mesh_path).write_bytes(client.mesh_file(SAMPLE_PATH).data)
        check_video(client, image)
        check_head(client)
        features = check_gallery(client, image)
    print(f"It serves the page, a photo, a video, a head and a gallery with features={features}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
