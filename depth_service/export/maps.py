"""Renders and encodes the depth and normal maps of a fitted face."""

import io
import math
from collections.abc import Callable
from dataclasses import replace

import cv2
import numpy as np
from numba import njit
from PIL import Image

from depth_service.export.bands import render_bands
from depth_service.export.png import CanvasRegion, write_png
from depth_service.geometry.cameras import FACING_CAMERA
from depth_service.geometry.rasterizer import Raster
from depth_service.morphable_model.fitted_face import FaceView, FittedFace
from rilievo.arrays import Array, Floats, Ints, Pixels
from rilievo.io.archives import write_npy
from rilievo.io.files import TRIM_HEADER, File
from rilievo.io.meshes.mesh import compute_vertex_normals
from rilievo.schemas.faces import DepthOptions, MapOptions

_PNG_STEP_MM = 0.1
# The frontal view is the same 200 by 240 mm window for every face, so that the maps of different faces are aligned.
_FRONTAL_MM_PER_PX, _FRONTAL_SIZE, _FRONTAL_ORIGIN_PX = 0.5, (400, 480), (199.5, 229.5)


def encode_depth_map(face: FittedFace, options: DepthOptions) -> File:
    """Encode camera-frame z in mm, or head-frame z for the frontal view, in `options.format`."""
    is_perspective = options.view != "frontal"
    region, headers = _render_map(face, options, _get_depth_mm)
    depth_mm = region.pixels  # NaN off the face
    if options.format == "npy":
        return File(write_npy(region.to_canvas(np.nan)), "npy", headers)
    covered = ~np.isnan(depth_mm)
    min_mm, max_mm = cv2.minMaxLoc(depth_mm, covered.view(np.uint8))[:2]
    match options.format:
        case "tiff":
            buffer, canvas = io.BytesIO(), region.to_canvas(np.nan)
            Image.fromarray(canvas).save(buffer, "TIFF", compression="tiff_lzw", description="Rilievo depth map in mm")
            return File(buffer.getvalue(), "tiff", headers)
        case "png":
            offset = str(math.floor(min_mm) - 1)
            # The faces of a group can span more than 16 bits of the usual step.
            step_mm = round(_PNG_STEP_MM * math.ceil((max_mm - int(offset)) / (0xFFFE * _PNG_STEP_MM)), 1)
            steps = _quantize_depth(depth_mm, np.float32(offset), np.float32(step_mm))
            text = {"depth_offset_mm": offset, "depth_step_mm": str(step_mm)}
            headers = headers | {"X-Depth-Step-Mm": str(step_mm)}
            text["intrinsics"] = headers["X-Map-Intrinsics"]  # a job's results have no headers
            return File(write_png(replace(region, pixels=steps), text), "png", headers | {"X-Depth-Offset-Mm": offset})
        case "preview":
            normalized = np.where(covered, (depth_mm - min_mm) / max(max_mm - min_mm, 1e-6), 0)
            levels = cv2.convertScaleAbs(1 - normalized if is_perspective else normalized, alpha=255)
            colours = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGBA)
            range_mm = f"{min_mm:.1f},{max_mm:.1f}"
            data = write_png(replace(region, pixels=colours * covered[..., None]), {"depth_range_mm": range_mm})
            return File(data, "png", headers | {"X-Depth-Range-Mm": range_mm})


def encode_normal_map(face: FittedFace, options: MapOptions) -> File:
    """Encode a PNG whose RGB is (normal + 1) / 2, with +x right, +y up and +z toward the viewer. Black is no face."""
    view = face.get_view(options.photo)
    normals = compute_vertex_normals(view.vertices, face.triangles)
    if options.view != "frontal":
        normals = normals @ (FACING_CAMERA @ view.pose.rotation).T

    def shade_band(raster: Raster) -> Pixels:
        planes = _fit_normal_planes(raster.screen, raster.triangles, normals, raster.perspective)
        return _shade_normals(raster.triangle_index, planes)

    region, headers = _render_map(face, options, shade_band)
    return File(write_png(region), "png", headers)


def _get_depth_mm(raster: Raster) -> Floats:
    return 1 / raster.inverse_depth if raster.perspective else raster.inverse_depth


def _render_map(
    face: FittedFace, options: MapOptions, shade: Callable[[Raster], Array]
) -> tuple[CanvasRegion, dict[str, str]]:
    """Return the face's bounding box in the map, whose pixels `shade` computes, and the map's headers."""
    screen, focal, centre, full_size = _project_to_viewport(face.get_view(options.photo), options)
    size = np.maximum(np.rint(full_size * min(1, options.size / full_size.max())), 1).astype(int)
    scale = size / full_size
    axes = (np.ascontiguousarray(screen[:, :2].T) + 0.5) * scale[:, None] - 0.5  # NumPy is slow on a short last axis
    start = np.clip(np.floor(axes.min(axis=1)), 0, size - 1).astype(int)
    end = np.clip(np.ceil(axes.max(axis=1)) + 1, start + 1, size).astype(int)
    screen[:, 0], screen[:, 1] = axes - start[:, None]
    pixels = render_bands(screen, face.triangles, (end - start).tolist(), shade, perspective=options.view != "frontal")
    centre, headers = (centre + 0.5) * scale - 0.5, {}
    if options.trim:
        headers[TRIM_HEADER] = ",".join(map(str, (*start, *(size - end))))
        centre, start, size = centre - start, 0 * start, end - start
    headers["X-Map-Intrinsics"] = ",".join(f"{value:.4f}" for value in (*(focal * scale), *centre))
    return CanvasRegion(pixels, *start.tolist(), *size.tolist()), headers


def _project_to_viewport(view: FaceView, options: MapOptions) -> tuple[Floats, Floats, Floats, Array]:
    """Return the (V, 3) screen points, and the map's (2,) focal lengths, centre and size in pixels before scaling."""
    if options.view == "frontal":
        focal, centre = np.array([1, -1]) / _FRONTAL_MM_PER_PX, np.array(_FRONTAL_ORIGIN_PX)
        return view.vertices * (*focal, 1) + (*centre, 0), focal, centre, np.array(_FRONTAL_SIZE)
    camera = view.camera
    start, end = np.reshape(view.box if options.view == "crop" else (0, 0, camera.width, camera.height), (2, 2))
    return view.screen - (*start, 0), np.full(2, camera.focal_px), camera.centre - start, end - start


@njit(cache=True, nogil=True, error_model="numpy")
def _quantize_depth(depth_mm: Floats, offset_mm: np.float32, step_mm: np.float32) -> Array:
    """Return the uint16 number of steps from `offset_mm` to each of the (H, W) depths, and 0 for NaN."""
    values_mm, steps = depth_mm.reshape(-1), np.empty(depth_mm.size, np.uint16)
    for pixel in range(len(steps)):
        step_count = np.rint((values_mm[pixel] - offset_mm) / step_mm)
        steps[pixel] = np.int32(step_count) if step_count > 0 else 0
    return steps.reshape(depth_mm.shape)


@njit(cache=True, nogil=True, error_model="numpy")
def _fit_normal_planes(screen: Floats, triangles: Ints, normals: Floats, perspective: bool) -> Floats:
    """Return (1 + F, 3, 3) planes over the screen, whose values are multiples of the interpolated (V, 3) `normals`.

    A plane has each axis's value at pixel (0, 0), and its derivatives by column and by row. The first one is 0.
    """
    planes = np.zeros((1 + len(triangles), 3, 3))
    for index in range(len(triangles)):
        a, b, c = triangles[index, 0], triangles[index, 1], triangles[index, 2]
        ax, ay = screen[a, 0], screen[a, 1]
        bx, by, cx, cy = screen[b, 0] - ax, screen[b, 1] - ay, screen[c, 0] - ax, screen[c, 1] - ay
        az, bz, cz = (screen[a, 2], screen[b, 2], screen[c, 2]) if perspective else (1.0, 1.0, 1.0)
        scale = 1 / (bx * cy - cx * by)
        for axis in range(3):
            value = normals[a, axis] * az
            to_b, to_c = normals[b, axis] * bz - value, normals[c, axis] * cz - value
            by_column, by_row = (to_b * cy - to_c * by) * scale, (to_c * bx - to_b * cx) * scale
            planes[1 + index, 0, axis] = value - by_column * ax - by_row * ay
            planes[1 + index, 1, axis], planes[1 + index, 2, axis] = by_column, by_row
    return planes


@njit(cache=True, nogil=True, fastmath=True)
def _shade_normals(triangle_index: Ints, planes: Floats) -> Pixels:
    """Evaluate and normalise each pixel's plane, and map it to 0-255. A zero vector becomes black."""
    (height, width), terms = triangle_index.shape, planes.reshape(-1, 9)
    colours, vectors = np.empty((height, 3 * width), np.uint8), np.empty((3, width), np.float32)
    for row in range(height):
        for column in range(width):  # the reads have their own loop, so that the other one is vectorised
            plane = np.uint64(1 + triangle_index[row, column])
            for axis in range(3):
                slopes = terms[plane, 3 + axis] * column + terms[plane, 6 + axis] * row
                vectors[axis, column] = terms[plane, axis] + slopes
        for column in range(width):
            x, y, z = vectors[0, column], vectors[1, column], vectors[2, column]
            length = np.sqrt(x * x + y * y + z * z)
            gain, half = np.float32(127.5) / max(length, np.float32(1e-15)), np.float32(0.5)
            colours[row, 3 * column] = np.int32((x + length) * gain + half)
            colours[row, 3 * column + 1] = np.int32((y + length) * gain + half)
            colours[row, 3 * column + 2] = np.int32((z + length) * gain + half)
    return colours.reshape(height, width, 3)
