"""Builds the JPEG textures of a fitted face. docs/texture.md describes the method."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from depth_service.fitting.unwrapping import FittedImage
from depth_service.morphable_model.face_pack import FacePack
from depth_service.morphable_model.texture_prior import TexturePrior
from depth_service.texture.completion import Source, complete_texture, match_exposures
from depth_service.texture.compositing import Term, composite_jpeg
from depth_service.texture.layers import LayerSampler
from depth_service.texture.lighting import relight_layer
from depth_service.texture.maps import MAP_SIZE_PX, compute_ramp, mirror_map, to_levels
from depth_service.texture.openings import FacialOpenings
from rilievo.arrays import Floats
from rilievo.io.meshes.mesh import Texture

_COARSE_SIZE_PX, _FINE_SIZE_PX = 512, 1024
# Above this resolution of the photo, the coarse texture would lose detail.
_MAX_COARSE_PX_PER_MM = 3.6
# A photo's priority halves where its expression moves the skin by this distance.
_EXPRESSION_MM = 2.5
# In the eyes and the mouth, which must not be averaged, a photo has this fraction of the priority of the one before it.
_OPENING_PRIORITY = 0.03
# A texel gives way to its mirror image over this range of the difference between their view cosines.
_MIRROR_ADVANTAGE_RANGE = 0.25, 0.55
Occlusions = Sequence[Collection[str]]  # the names of the occluded regions in each photo
_FLAT_PRIOR = TexturePrior(*(np.zeros((count, MAP_SIZE_PX, MAP_SIZE_PX), np.float32) for count in (3, 1)))


class FaceTextures(NamedTuple):
    """The textures of one face."""

    neutral: Texture  # with open eyes and a closed mouth
    by_photo: tuple[Texture | None, ...]  # with the photo's closed eyes or open mouth; None if it has neither


class TextureBuilder:
    """Builds sRGB textures in the UV layout of one pack's template. It is thread-safe."""

    def __init__(self, pack: FacePack) -> None:
        self._pack, self._sampler = pack, LayerSampler(pack.template)

    def build_texture(self, fitted_images: Sequence[FittedImage], occlusions: Occlusions) -> Texture:
        """Build only the neutral texture, which serves all frames of an animation."""
        return self._encode_texture(*complete_texture(self._build_sources(fitted_images, occlusions)))

    def build_textures(
        self, fitted_images: Sequence[FittedImage], occlusions: Occlusions, *, is_single: bool = False
    ) -> FaceTextures:
        """Build the textures from each photo, its view, and the (V, 3) vertices in mm with its expression.

        If `is_single`, the first photo's texture replaces the neutral one, and no other is encoded.
        """
        sources = self._build_sources(fitted_images, occlusions)
        neutral = complete_texture(sources)
        if is_single:
            texture = self._build_expression_texture(*neutral, sources[0]) or self._encode_texture(*neutral)
            return FaceTextures(texture, (None,) * len(sources))
        by_photo = tuple(self._build_expression_texture(*neutral, source) for source in sources)
        return FaceTextures(self._encode_texture(*neutral), by_photo)

    @cached_property
    def _openings(self) -> FacialOpenings:
        return FacialOpenings(self._pack, self._sampler.chart)

    def _build_sources(self, fitted_images: Sequence[FittedImage], occlusions: Occlusions) -> list[Source]:
        """Return the source of each photo, with the exposure of the most frontal one."""
        is_fine = max(view.scale for _, view, _ in fitted_images) > _MAX_COARSE_PX_PER_MM
        size_px = _FINE_SIZE_PX if is_fine else _COARSE_SIZE_PX
        order = np.argsort([view.rotation[2, 2] for _, view, _ in fitted_images])
        # An occluder stays if the pack has no prior to replace it, or if nothing would show the person's own eyes.
        is_omitted = self._pack.texture_prior and any("eyes" not in regions for regions in occlusions)
        ranked = enumerate((fitted_images[index], occlusions[index] if is_omitted else ()) for index in order)
        sources = match_exposures([self._build_source(*photo, size_px, rank) for rank, photo in ranked])
        return [sources[rank] for rank in order.argsort()]

    def _build_source(self, fitted_image: FittedImage, omitted: Collection[str], size_px: int, rank: int) -> Source:
        """Return the source of the photo that has the zero-based `rank` among the most frontal ones.

        It excludes the occluder in front of the regions `omitted`.
        """
        (_, view, vertices), sampler, openings = fitted_image, self._sampler, self._openings
        layer = sampler.sample_layer(fitted_image, size_px)
        offsets = self._pack.template.compute_expression_offsets(view.expression)
        is_changed = openings.find_changed(vertices, offsets)
        is_changed &= [name not in omitted for name in ("eyes", "eyes", "mouth")]
        changed = openings.masks[is_changed].sum(axis=0)
        prior, unchanged = self._pack.texture_prior or _FLAT_PRIOR, 1 - changed
        if omitted:
            unchanged *= 1 - openings.compute_occluder_mask(omitted)
        correction, expected, confidence = relight_layer(layer, prior, sampler.chart, unchanged, sampler.hair_region)
        confidence = confidence * unchanged
        # Where the other side is seen more directly, its mirror image is sharper and better aligned.
        confidence *= 1 - compute_ramp(mirror_map(layer.cosines * confidence) - layer.cosines, *_MIRROR_ADVANTAGE_RANGE)
        confidence = openings.select_eyeballs(confidence, layer.confidence * unchanged)

        priority = np.square(np.square(layer.cosines)) * _OPENING_PRIORITY ** (rank * openings.masks.sum(axis=0))
        priority /= 1 + sampler.chart.interpolate(np.einsum("vc,vc->v", offsets, offsets)) / _EXPRESSION_MM**2
        expression_maps = None
        if is_changed.any():
            region = np.minimum(3 * changed, 1)
            expression_maps = region, region * compute_ramp(layer.confidence, 0, 0.5)
        if is_changed[2]:
            expected = expected + openings.estimate_closed_mouth(layer.colours + correction - expected, confidence)
        return Source(layer.get_planes, layer.colours, correction, expected, confidence, priority, expression_maps)

    def _build_expression_texture(self, neutral: list[Term], background: Floats, source: Source) -> Texture | None:
        if source.expression_maps is None:
            return None
        changed, alpha = source.expression_maps
        # A turned photo hides one corner of the mouth, or one eye. The mirror image must not turn a wink into a blink.
        mirror_alpha = mirror_map(alpha) * np.maximum(changed - alpha, 0)
        gain = to_levels(source.correction)
        added = [source.create_term(alpha * gain)]
        if mirror_alpha.any():
            added.append(source.create_term(mirror_alpha * mirror_map(gain), is_mirrored=True))
        return self._encode_texture(neutral, background, 1 - alpha - mirror_alpha, added)

    def _encode_texture(
        self, terms: list[Term], background: Floats, weights: Floats | float = 1.0, added: Sequence[Term] = ()
    ) -> Texture:
        """Encode the sum of `terms` and `background` times the (N, N) `weights`, plus the terms `added`."""
        weighted = [term._replace(gain=weights * term.gain) for term in terms]
        return Texture(self._pack.template.uv, composite_jpeg([*weighted, *added], weights * background))
