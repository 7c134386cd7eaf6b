"""Completes a face's texture to the atlas of a whole head."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np
import scipy
from numba import njit

from depth_service.fitting.unwrapping import rasterize_uv_chart
from depth_service.head.atlas import EYE_BOXES, FACE_BOX, MOUTH_BOX, Box, get_pixel_slices, sample_texture
from depth_service.head.crops import SegmentedView, encode_jpeg
from depth_service.head.irises import measure_eyes
from depth_service.head.model import load_head_model, load_texture_maps
from depth_service.head.scalp import compute_skin_difference, estimate_hair_colour, unwrap_scalp
from depth_service.texture.compositing import encode_in_bands
from depth_service.texture.inpainting import fill_push_pull
from rilievo.arrays import Array, Floats, Ints, Mask, Pixels
from rilievo.io.meshes.mesh import compute_vertex_normals

_JPEG_QUALITY = 92
_LUMINANCE = np.array([0.299, 0.587, 0.114], np.float32)
_REFERENCE_WHITE_LEVEL, _MIN_EXPOSURE = 215.0, 0.62
_MIN_TEETH_LEVEL = 170.0  # a renderer that casts shadows darkens the teeth again
_MAX_WHITE_TO_SKIN_RATIO = 2.8  # that of very dark skin; without it, eyes and teeth glow in an underexposed photo
_WARM_GAINS = (1.0, 0.97, 0.94)  # eyes and teeth reflect the skin around them
_LID_BLUR_UV = 0.007
# The rows of the face's texture to which a photo's exposure is matched. Below them, the photo may show a mask.
_UPPER_FACE_FRACTION = 0.3


def build_head_texture(points: Floats, face_pixels: Pixels, is_eye_open: Mask, views: Sequence[SegmentedView]) -> bytes:
    """Return the JPEG atlas, which has twice the side of the face's texture.

    Args:
        points: The (P, 3) neutral head in mm.
        face_pixels: The face's sRGB texture, which the atlas contains unchanged except near its edge and openings.
        is_eye_open: (2,) for the left and the right eye in the photo.
        views: The photos, from which the hair comes. Without any, it gets the colour of the eyebrows.
    """
    maps, normals = load_texture_maps(), compute_vertex_normals(points, load_head_model().skin_triangles)
    skin = np.median(sample_texture(face_pixels, maps.skin_sample_uv)[0], axis=0).astype(np.float32)
    hair = estimate_hair_colour(points, normals, skin, views)
    if hair is None:
        brows = sample_texture(face_pixels, maps.brow_sample_uv)[0]
        hair = 0.8 * brows[np.argsort(brows @ _LUMINANCE)[: len(brows) // 8]].mean(axis=0)
    hair = hair.astype(np.float32)
    face, face_weights, rim = _extend_face(face_pixels, len(maps.hair_fraction))
    photos = unwrap_scalp(points, normals, views, face, face_weights)
    fractions = maps.rim_fraction, maps.hair_fraction, maps.photo_fraction
    tint = cv2.transform(maps.skin_tint, _build_desaturation(skin))
    coarse = _compose_layers(skin, np.asarray(tint), rim, hair, photos, *fractions)
    atlas, hair_fraction = (_resize_square(values, len(maps.skin_detail)) for values in coarse)
    contrast = float(np.interp(compute_skin_difference(hair, skin), (0.1, 0.25), (0, 0.07 + 3 / (hair.mean() + 5))))
    _add_details(atlas, hair_fraction, maps.skin_detail, maps.hair_detail, hair - skin, contrast)
    atlas = _resize_square(atlas, 2 * len(face_pixels))
    face_box = _paste_face(atlas, face_pixels)

    irises, sclera_level = measure_eyes(maps, face_pixels, is_eye_open)
    lighting = _estimate_lighting(skin, sclera_level)
    source_colours = sample_texture(face_box, maps.interior_source_uv)[0] * maps.interior_weights[:, None]
    rows, columns, anchors = _get_interior_texels(len(face_pixels))
    face_box[rows, columns] = (anchors @ (source_colours + maps.interior_colours @ lighting.T)).clip(0, 255)
    # A small photo blurs the sclera into the lids, and teeth are never darker than the skin.
    teeth_level = max(1.15 * sclera_level, 1.4 * float(skin @ _LUMINANCE), _MIN_TEETH_LEVEL)
    _paste_tile(atlas, MOUTH_BOX, cv2.transform(maps.mouth_box_colours, _estimate_lighting(skin, teeth_level)))
    sclera = cv2.transform(maps.eye_box_colours, lighting)
    for box, colours in zip(EYE_BOXES, irises, strict=True):
        _paste_tile(atlas, box, cv2.add(sclera, cv2.transform(maps.eye_box_iris_gains, colours.T / 128)))
    return encode_in_bands(lambda top, bottom: encode_jpeg(atlas[top:bottom], _JPEG_QUALITY), len(atlas))


def _extend_face(face_pixels: Pixels, size_px: int) -> tuple[Floats, Floats, Floats]:
    """Return the face's colours in an atlas of `size_px`, 1 on its upper part, and their smooth extrapolation."""
    face, weights = np.zeros((size_px, size_px, 3), np.float32), np.zeros((size_px, size_px), np.float32)
    face_box, step = get_pixel_slices(FACE_BOX, size_px), max(1, len(face_pixels) // size_px)
    face[face_box] = cv2.resize(face_pixels[::step, ::step], (size_px // 2,) * 2, interpolation=cv2.INTER_AREA)
    weights[face_box] = _get_resized_map("face_box_alpha", size_px // 2) > 100
    rim = np.asarray(cv2.resize(fill_push_pull(face[::2, ::2], weights[::2, ::2]), weights.shape), np.float32)
    weights[face_box][round(_UPPER_FACE_FRACTION * size_px / 2) :] = 0
    return face, weights, rim


def _paste_face(atlas: Pixels, face_pixels: Pixels) -> Pixels:
    """Blend the face's texture into `atlas`, and return the view of its box."""
    rows, columns = get_pixel_slices(FACE_BOX, len(atlas))
    face_box = atlas[rows, columns]
    _blend_in_place(atlas, rows.start, columns.start, face_pixels, _get_resized_map("face_box_alpha", len(face_box)))
    # The upper lids are blurred sideways. A blink stretches them several times, and would draw each lash as a streak.
    alpha = _get_resized_map("face_box_blur", len(face_box))
    left, top, width, height = cv2.boundingRect(alpha)
    window, sigma_px = np.s_[top : top + height, left : left + width], _LID_BLUR_UV * len(face_box)
    blurred = cv2.GaussianBlur(face_box[window], (0, 0), sigmaX=sigma_px, sigmaY=sigma_px / 5)
    _blend_in_place(atlas, rows.start + top, columns.start + left, np.asarray(blurred), alpha[window].copy())
    return face_box


def _estimate_lighting(skin: Floats, white_level: float) -> Floats:
    """Return the (3, 3) colour transform of what the photo does not show: its exposure, and grey for a grey photo."""
    exposure = float(np.clip(white_level / _REFERENCE_WHITE_LEVEL, _MIN_EXPOSURE, 1))
    exposure = min(exposure, _MAX_WHITE_TO_SKIN_RATIO * float(skin @ _LUMINANCE) / _REFERENCE_WHITE_LEVEL)
    return exposure * _build_desaturation(skin, _WARM_GAINS)


def _build_desaturation(skin: Floats, gains: Sequence[float] = (1, 1, 1)) -> Floats:
    """Return a (3, 3) colour transform: to grey if the (3,) `skin` is grey, and otherwise by the channels' `gains`."""
    saturation = float(np.clip(np.ptp(skin) / max(skin.max(), 1) / 0.15, 0, 1))
    return np.asarray(saturation * np.diag(gains) + (1 - saturation) * _LUMINANCE)


def _paste_tile(atlas: Pixels, box: Box, pixels: Array) -> None:
    target = atlas[get_pixel_slices(box, len(atlas))]
    target[:] = cv2.resize(pixels, target.shape[1::-1], interpolation=cv2.INTER_AREA)


@cache
def _get_resized_map(name: str, size_px: int) -> Pixels:
    return _resize_square(getattr(load_texture_maps(), name), size_px)


def _resize_square(pixels: Pixels, size_px: int) -> Pixels:
    return pixels if len(pixels) == size_px else np.asarray(cv2.resize(pixels, (size_px, size_px)), np.uint8)


@cache
def _get_interior_texels(size_px: int) -> "tuple[Ints, Ints, scipy.sparse.csr_array]":
    """Return the N texels of the face's box between `interior_vertices`, and their (N, vertices) weights."""
    model, vertices = load_head_model(), load_texture_maps().interior_vertices
    indices = np.full(len(model.uv), -1)
    indices[vertices] = np.arange(len(vertices))
    triangles = indices[model.triangles]
    uv = (model.uv[vertices] - FACE_BOX[:2]) / np.subtract(FACE_BOX[2:], FACE_BOX[:2])
    chart = rasterize_uv_chart(uv, triangles[(triangles >= 0).all(axis=1)], size_px)
    rows, columns = np.nonzero(chart.covered)
    corners = chart.triangles[chart.triangle_index[rows, columns]]
    offsets = chart.screen[corners, :2] - np.c_[columns, rows][:, None]
    areas = np.linalg.det(np.stack([np.roll(offsets, -1, axis=1), np.roll(offsets, -2, axis=1)], axis=2))
    entries = (areas / areas.sum(axis=1, keepdims=True)).ravel(), (np.arange(len(rows)).repeat(3), corners.ravel())
    return rows, columns, scipy.sparse.csr_array(entries, shape=(len(rows), len(vertices)))


@njit(cache=True, nogil=True, fastmath=True)
def _compose_layers(
    skin: Floats,
    tint: Pixels,
    rim: Floats,
    hair: Floats,
    photos: Floats,
    rim_fraction: Pixels,
    hair_fraction: Pixels,
    photo_fraction: Pixels,
) -> tuple[Pixels, Pixels]:
    """Blend skin, the face's rim, a typical haircut and the photos. Return the colours, and the fraction of hair."""
    colours, fractions, to_hair = np.empty_like(tint), np.empty_like(hair_fraction), hair - skin
    skin_level, hair_level, squared_distance = skin.sum() + 1, hair.sum(), (to_hair**2).sum()
    for row in range(len(tint)):
        for column in range(len(tint)):
            photo, haircut = photos[row, column], hair_fraction[row, column] / 255
            # A highlight would stay in place under any other light, so it fades to the colour of the forehead or hair.
            forehead = rim[row, column]
            forehead_level = forehead[0] + forehead[1] + forehead[2]
            diffuse, level = (forehead, forehead_level) if forehead_level > hair_level else (hair, hair_level)
            highlight = min(max(3 * ((photo[0] + photo[1] + photo[2]) / max(level, skin_level) - 1), 0), 1)
            opacity = photo[3] * photo_fraction[row, column] / 255
            similarity = 200 * haircut  # decides if the hair has the colour of the skin
            for channel in range(3):
                value = skin[channel] * tint[row, column, channel] / 128
                value += rim_fraction[row, column] / 255 * (rim[row, column, channel] - value)
                value += haircut * (hair[channel] - value)
                value += opacity * (photo[channel] + highlight * (diffuse[channel] - photo[channel]) - value)
                colours[row, column, channel] = min(value + 0.5, 255)
                similarity += (value - skin[channel]) * to_hair[channel]
            limit = max(hair_fraction[row, column], photo_fraction[row, column])
            fractions[row, column] = limit * min(max(similarity / (squared_distance + 200), 0), 1)
    return colours, fractions


@njit(cache=True, nogil=True, fastmath=True)
def _add_details(
    atlas: Pixels, hair_fraction: Pixels, skin_detail: Pixels, hair_detail: Pixels, to_hair: Floats, contrast: float
) -> None:
    """Modulate `atlas` by the details. Along the hairline, the strands move a texel toward hair or toward skin."""
    gains, shifts = np.empty(len(atlas), np.float32), np.empty(len(atlas), np.float32)
    # Dark hair needs more relative contrast, or its strands vanish.
    strand_gain, zero, maximum = np.float32(contrast), np.float32(0), np.float32(255)
    for row in range(len(atlas)):
        for column in range(len(atlas)):
            fraction = np.float32(hair_fraction[row, column]) * np.float32(1 / 255)
            strand = fraction * (np.float32(hair_detail[row, column]) - np.float32(128)) * np.float32(1 / 40)
            gains[column] = np.float32(skin_detail[row, column]) * np.float32(1 / 128) + strand * strand_gain
            shifts[column] = np.float32(0.35) * (np.float32(1) - fraction) * strand
        texels, red, green, blue = atlas[row].reshape(-1), to_hair[0], to_hair[1], to_hair[2]
        for column in range(len(gains)):
            gain, shift = gains[column], shifts[column]
            texels[3 * column] = min(max((np.float32(texels[3 * column]) - shift * red) * gain, zero), maximum)
            texels[3 * column + 1] = min(
                max((np.float32(texels[3 * column + 1]) - shift * green) * gain, zero), maximum
            )
            texels[3 * column + 2] = min(max((np.float32(texels[3 * column + 2]) - shift * blue) * gain, zero), maximum)


@njit(cache=True, nogil=True)
def _blend_in_place(background: Pixels, top: int, left: int, foreground: Pixels, alpha: Pixels) -> None:
    """Blend `foreground` into `background` at `top` and `left`. The arrays are contiguous, so the loops vectorise."""
    opacities = np.empty(3 * alpha.shape[1], np.uint8)
    for row in range(len(alpha)):
        for column in range(alpha.shape[1]):
            opacities[3 * column] = opacities[3 * column + 1] = opacities[3 * column + 2] = alpha[row, column]
        source, target = foreground[row].reshape(-1), background[top + row].reshape(-1)[3 * left :]
        for index in range(len(source)):
            level, opacity = np.float32(target[index]), np.float32(opacities[index]) * np.float32(1 / 255)
            target[index] = np.int32(level + opacity * (np.float32(source[index]) - level) + np.float32(0.5))
