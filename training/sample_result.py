"""python -m training.sample_result: renders the manual's image of the service's outputs for the sample photo."""

import io

from PIL import Image

from depth_service.export.maps import encode_depth_map
from depth_service.export.novel_view import render_view
from depth_service.inference.sessions import MediaPipeSessions
from depth_service.pipelines.engine import Engine
from rilievo.io.meshes.mesh import Mesh
from rilievo.sample import SAMPLE_PATH, read_sample_photo
from rilievo.schemas.faces import DepthOptions, FitOptions
from rilievo.settings import Settings
from training.context import ROOT

_WIDTH, _HEIGHT = 400, 500


def main() -> None:
    """Write the photo, its depth map and two novel views to `docs/result.jpg`."""
    pipeline = Engine(MediaPipeSessions.load(Settings().weights_dir)).default
    face = pipeline.reconstruct([read_sample_photo()], FitOptions(), texture=True).face
    left, top, right, bottom = face.views[0].box
    x, y, half = (left + right) // 2, (top + bottom) // 2, round(0.66 * (bottom - top))
    y = min(y, face.views[0].camera.height - half)
    window = x - half * _WIDTH // _HEIGHT, y - half, x + half * _WIDTH // _HEIGHT, y + half
    depth = io.BytesIO(encode_depth_map(face, DepthOptions(format="preview")).data)
    panels = [Image.open(file).convert("RGBA").crop(window).resize((_WIDTH, _HEIGHT)) for file in (SAMPLE_PATH, depth)]
    for texture, yaw in ((face.texture, -25), (None, 65)):
        view = render_view(Mesh(face.views[0].vertices, face.triangles, texture), yaw, 0, 0, _HEIGHT)
        panels.append(Image.fromarray(view[:, (_HEIGHT - _WIDTH) // 2 :][:, :_WIDTH]))
    image = Image.new("RGB", (len(panels) * _WIDTH, _HEIGHT), (236, 239, 243))
    for index, panel in enumerate(panels):
        image.paste(panel, (index * _WIDTH, 0), panel)
    image.save(ROOT / "docs" / "result.jpg", quality=88)


if __name__ == "__main__":
    main()
