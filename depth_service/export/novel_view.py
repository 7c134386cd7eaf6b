"""Renders a fitted face from a new viewpoint."""

import cv2
import numpy as np
from simplejpeg import decode_jpeg

from depth_service.export.bands import render_bands
from depth_service.export.meshes import build_mesh
from depth_service.export.png import CanvasRegion, write_png
from depth_service.geometry.cameras import FACING_CAMERA, Camera, Pose, build_head_rotation
from depth_service.geometry.rasterizer import Raster
from depth_service.inference.sessions import MediaPipeSessions
from depth_service.morphable_model.fitted_face import FittedFace
from rilievo.arrays import Array, Pixels
from rilievo.io.files import File
from rilievo.io.meshes.mesh import Mesh
from rilievo.schemas.faces import MeshOptions, ViewOptions

_DISTANCE_MM = 800.0
# The side of the view, and the point at its centre about which the mesh turns.
_FACE_FRAMING_MM, _HEAD_FRAMING_MM = (230.0, (0, 5, -45)), (345.0, (0, 3, -108))
_UNTEXTURED_RGB = np.array([225, 215, 205], np.float32)
_BACKGROUND_RGBA = np.array([255, 255, 255, 0], np.uint8)


def render_view(mesh: Mesh, yaw: float, pitch: float, roll: float, size: int) -> Pixels:
    """Render a head-frame mesh in mm, rotated by angles in degrees, as a (size, size, 4) RGBA image.

    A mesh without a texture gets diffuse shading. The background is transparent white.
    """
    render_size = 2 * size if size <= 512 else size  # small images are supersampled
    viewport_mm, pivot_mm = _HEAD_FRAMING_MM if mesh.parts else _FACE_FRAMING_MM
    rotation = FACING_CAMERA @ build_head_rotation(yaw, pitch, roll)
    pose = Pose(rotation, np.array([0, 0, _DISTANCE_MM]) - rotation @ np.array(pivot_mm))
    camera = Camera(render_size * _DISTANCE_MM / viewport_mm, render_size, render_size)
    screen = camera.to_screen(mesh.vertices, pose)
    # OpenCV resamples four channels more than twice as fast as three.
    texture = decode_jpeg(mesh.texture.jpeg, "RGBA") if mesh.texture else None
    if mesh.texture and texture is not None:
        values = mesh.texture.uv * (len(texture), -len(texture)) + (-0.5, len(texture) - 0.5)
    else:
        light_direction = rotation.T @ (-0.3, -0.35, -0.89)
        diffuse = np.abs(mesh.compute_normals() @ light_direction)
        values = np.c_[(0.15 + 0.85 * diffuse[:, None]) * _UNTEXTURED_RGB, np.full(len(diffuse), 255)]

    def shade_band(raster: Raster) -> Array:
        image = raster.interpolate(values)
        if texture is None:
            colours = cv2.convertScaleAbs(image)
        else:
            colours = cv2.remap(texture, image, None, cv2.INTER_LINEAR, borderValue=(0, 0, 0, 255))
        band = np.full(raster.covered.shape, _BACKGROUND_RGBA.view(np.uint32))[..., None].view(np.uint8)
        return cv2.copyTo(colours, raster.covered.view(np.uint8), band)

    rgba = render_bands(screen, mesh.triangles, (render_size, render_size), shade_band, perspective=True)
    return np.asarray(cv2.resize(rgba, (size, size), interpolation=cv2.INTER_AREA), np.uint8)


def encode_view(face: FittedFace, options: ViewOptions, sessions: MediaPipeSessions) -> File:
    """Encode a PNG of the face or head, with the expression of `options.photo` and the rotation in `options`."""
    mesh = build_mesh(face, MeshOptions(photo=options.photo, region=options.region), sessions)
    rgba = render_view(mesh, options.yaw, options.pitch, options.roll, options.size)
    return File(write_png(CanvasRegion(rgba, 0, 0, options.size, options.size)), "png")
