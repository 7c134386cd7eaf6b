"""The part of a face pack that describes how faces look: a linear model of textures in the template's UV layout."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from depth_service.morphable_model.pack_arrays import ANY_LENGTH, read_floats
from rilievo.arrays import Array, Floats
from rilievo.errors import InvalidRequestError
from rilievo.io.packs import Pack

PRIOR_SIZE_PX = 128
_MAX_COMPONENT_COUNT, _MAX_MAGNITUDE = 64, 4.0


@dataclass(frozen=True)
class TexturePrior:
    """Textures under soft frontal light, in log RGB relative to the skin's colour. N is `PRIOR_SIZE_PX`."""

    mean: Floats  # (3, N, N) float32
    components: Floats  # (K, N, N) float32 log luminance, for standard normal coefficients

    @classmethod
    def from_pack(cls, pack: Pack) -> "TexturePrior | None":
        """Return the prior of `pack`, or None if it has none. Raises `InvalidRequestError` for an invalid array."""
        if "texture_mean" not in pack.arrays:
            return None
        size = PRIOR_SIZE_PX
        mean = read_floats(pack, "texture_mean", 3, size, size)
        components = read_floats(pack, "texture_components", ANY_LENGTH, size, size)
        if len(components) > _MAX_COMPONENT_COUNT or max(np.abs(mean).max(), np.abs(components).max()) > _MAX_MAGNITUDE:
            raise InvalidRequestError(
                f"The pack's 'texture_mean' and 'texture_components' must have values within +-{_MAX_MAGNITUDE}, and "
                f"at most {_MAX_COMPONENT_COUNT} components."
            )
        return cls(mean, components)

    @cached_property
    def mean_luminance(self) -> Floats:
        """The (N, N) average of the channels of `mean`."""
        return np.asarray(self.mean.mean(axis=0))

    @cached_property
    def mean_chroma(self) -> Floats:
        """The (3, N, N) `mean` without its luminance."""
        return np.asarray(self.mean - self.mean_luminance)

    def to_arrays(self) -> dict[str, Array]:
        """Return the arrays that `from_pack` reads."""
        return {"texture_mean": self.mean.astype(np.float16), "texture_components": self.components.astype(np.float16)}
