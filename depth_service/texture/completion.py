"""Blends the photos of one face, and fills what none shows from the other side of the face or from the prior."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from depth_service.texture.compositing import Term
from depth_service.texture.maps import extrapolate_map, mirror_map, to_levels
from depth_service.texture.planes import Planes
from rilievo.arrays import Floats

# The resolutions at which exposure is matched, and at which a filled region continues its surroundings.
_EXPOSURE_SIZE_PX, _FILL_SIZE_PX = 16, 32
# In map pixels. A smaller region is not worth a mirror image, and the prior fills it.
_MIN_MIRRORED_AREA = 60


@dataclass(frozen=True)
class Source:
    """One photo's contribution to a texture. The maps have `MAP_SIZE_PX` pixels, N, and are in log colours."""

    get_planes: Callable[[], Planes]
    colours: Floats  # (3, N, N) of the planes
    correction: Floats  # (3, N, N) to add to `colours`
    expected: Floats  # (3, N, N) the prior's estimate of the corrected colours
    confidence: Floats  # (N, N) from 0 to 1
    priority: Floats  # (N, N) the weight among sources of equal confidence
    # (N, N) each: the region of closed eyes or an open mouth, which `confidence` excludes, and its visible part.
    expression_maps: tuple[Floats, Floats] | None

    def create_term(self, gain: Floats, *, is_mirrored: bool = False) -> Term:
        """Return the photo, or its mirror image, as a summand with the (3, N, N) `gain`."""
        return Term(self.get_planes(), self.colours, gain, is_mirrored)


def match_exposures(sources: Sequence[Source]) -> list[Source]:
    """Correct the exposure, white balance and remaining lighting of each source to match those before it."""
    matched, confidence = [sources[0]], sources[0].confidence
    reference = sources[0].colours + sources[0].correction
    for source in sources[1:]:
        # The prior's estimates give the overall difference, even if the photos show different sides of the face.
        offset = (sources[0].expected - source.expected).mean(axis=(1, 2), keepdims=True)
        colours = source.colours + source.correction
        overlap = confidence * source.confidence
        change = offset + extrapolate_map(reference - colours - offset, overlap, _EXPOSURE_SIZE_PX)
        matched.append(replace(source, correction=source.correction + change, expected=source.expected + offset))
        added = source.confidence * (1 - confidence)
        confidence = confidence + added
        reference += (colours + change - reference) * (added / (confidence + 1e-9))
    return matched


def complete_texture(sources: Sequence[Source]) -> tuple[list[Term], Floats]:
    """Return the arguments of `composite_jpeg` for the texture of `sources`, whose exposures are matched."""
    confidence = np.maximum.reduce([source.confidence for source in sources])
    weights = np.array([np.square(source.confidence) * source.priority for source in sources]) + np.float32(1e-30)
    weights /= weights.sum(axis=0)
    colours = (weights[:, None] * [source.colours + source.correction for source in sources]).sum(axis=0)
    expected = np.mean([source.expected for source in sources], axis=0)
    base = expected + _extrapolate_residuals(colours - expected, confidence)
    # The difference between the two sides is mostly lighting, which the mirror image takes from its new position.
    mirror_gain, unfilled = to_levels(base - mirror_map(base)), 1 - confidence
    mirror_confidence = mirror_map(confidence) * unfilled

    terms = []
    for weight, source in zip(weights, sources, strict=True):
        gain, mirror_weight = to_levels(source.correction), mirror_map(weight) * mirror_confidence
        terms.append(source.create_term(weight * confidence * gain))
        if mirror_weight.sum() > _MIN_MIRRORED_AREA:
            terms.append(source.create_term(mirror_weight * mirror_map(gain) * mirror_gain, is_mirrored=True))
            unfilled -= mirror_weight
    return terms, unfilled * to_levels(base)


def _extrapolate_residuals(residuals: Floats, confidence: Floats) -> Floats:
    """Return the low frequencies of the (3, N, N) `residuals`, extended by symmetry and then across the seams."""
    both_sides = confidence + mirror_map(confidence)
    weighted = residuals * confidence
    averages = (weighted + mirror_map(weighted)) / (both_sides + 1e-9)
    symmetric = extrapolate_map(averages, np.minimum(both_sides, 1), _FILL_SIZE_PX)
    return symmetric + extrapolate_map(residuals - symmetric, np.square(confidence), _FILL_SIZE_PX)
