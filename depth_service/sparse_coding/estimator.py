"""Depth estimation from a frontal intensity image (section 4.5 of the paper)."""

from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from depth_service.sparse_coding.lasso import add_products
from depth_service.sparse_coding.model import Dictionaries
from depth_service.sparse_coding.patches import PatchPooler
from depth_service.sparse_coding.settings import CodingConfig
from depth_service.sparse_coding.solvers import SOLVERS, Solution, Solver
from rilievo.arrays import Floats
from rilievo.server.scheduler import run_checkpoint

_DISCARDED_ENERGY_FRACTION = 5e-4


@dataclass(frozen=True)
class DepthEstimate:
    """Estimated frontal depth and its convergence history."""

    depth_mm: Floats  # (H, W)
    changes_mm: list[float]  # RMS change of the depth in each pass
    objective: float | None  # equation 1 or 6 in the last pass; None unless requested


class RegionCoder:
    """Solves equations 1 and 6 for one region, each as a lasso with its own Gram matrix.

    JDL shares one code between both domains; CDL concatenates the two codes. Without `recode_shade`, CDL fixes the
    intensity code, which leaves an elastic net for the depth code.
    """

    def __init__(self, coding: CodingConfig, intensity_atoms: Floats, depth_atoms: Floats, solver: Solver) -> None:
        self._coding, self._solver = coding, solver
        self._intensity_atoms, self._depth_atoms = intensity_atoms, depth_atoms
        self._intensity_gram, depth_gram = intensity_atoms @ intensity_atoms.T, depth_atoms @ depth_atoms.T
        # CDL's depth codes depend only on these products and would amplify a low-rank approximation error.
        self._depth_factors = _factorize_low_rank(depth_atoms) if coding.method == "jdl" else [depth_atoms.T]
        self._concatenates_codes = coding.method == "cdl" and coding.recode_shade
        self._fixes_intensity = coding.method == "cdl" and not coding.recode_shade
        coupling = np.float32(coding.coupling) * np.eye(len(depth_gram), dtype=np.float32)
        if self._concatenates_codes:
            self._gram = np.block([[self._intensity_gram + coupling, -coupling], [-coupling, depth_gram + coupling]])
        else:
            self._gram = depth_gram + (coupling if self._fixes_intensity else self._intensity_gram)

    def encode_intensity(self, intensity: Floats) -> tuple[Solution, Floats]:
        """Encode (N, P) intensity patches alone; also return their (N, K) term of all later correlations."""
        correlations = intensity @ self._intensity_atoms.T
        codes = self._solver(self._intensity_gram, correlations, self._coding.sparsity).codes
        if self._fixes_intensity:
            np.multiply(codes, np.float32(self._coding.coupling), out=correlations)
        return Solution(np.hstack([codes, codes]) if self._concatenates_codes else codes), correlations

    def encode_depth(self, intensity_term: Floats, depth: Floats, previous: Solution) -> Solution:
        """Encode (N, P) depth patches with the (N, K) `intensity_term`, warm-started from `previous`."""
        correlations = reduce(np.matmul, self._depth_factors, depth)
        if self._concatenates_codes:
            correlations = np.hstack([intensity_term, correlations])
        else:
            correlations += intensity_term
        return self._solver(self._gram, correlations, self._coding.sparsity, previous)

    def decode_depth(self, codes: Floats, offsets: Floats) -> Floats:
        """Return the (N, P) depth patches of `codes`, with their (N,) `offsets` added back."""
        patches = np.repeat(offsets[:, None], self._depth_atoms.shape[1], axis=1)
        add_products(codes, codes.shape[1] - len(self._depth_atoms), self._depth_atoms, patches)
        return patches

    def compute_objective(self, intensity: Floats, depth: Floats, intensity_term: Floats, codes: Floats) -> float:
        """Return equation 1 or 6, summed over the (N, P) intensity and depth patches."""
        coding, atom_count = self._coding, len(self._depth_atoms)
        if self._fixes_intensity:
            codes = np.hstack([intensity_term / coding.coupling, codes])
        intensity_codes, depth_codes = codes[:, :atom_count], codes[:, -atom_count:]
        errors = (intensity - intensity_codes @ self._intensity_atoms, depth - depth_codes @ self._depth_atoms)
        squares = [np.square(error).sum(dtype=np.float64) for error in (*errors, intensity_codes - depth_codes)]
        penalty = coding.sparsity * np.abs(codes).sum(dtype=np.float64)
        return float(squares[0] + squares[1] + coding.coupling * squares[2] + penalty)


def _factorize_low_rank(atoms: Floats) -> list[Floats]:
    """Factor `atoms.T` approximately into (P, R) and (R, K). Depth is smooth, so R is small and products are fast."""
    energies, directions = np.linalg.eigh(atoms.T @ atoms)
    basis = np.ascontiguousarray(directions[:, energies.cumsum() >= _DISCARDED_ENERGY_FRACTION * energies.sum()])
    return [basis, basis.T @ atoms.T]


class DepthEstimator:
    """Estimates frontal depth with trained dictionaries. Thread-safe."""

    def __init__(self, model: Dictionaries, solver: Solver = SOLVERS["compiled"]) -> None:
        self.model, coding = model, model.normalizer.coding
        self._corners = model.normalizer.list_patch_corners()
        self._pool = PatchPooler(model.reference_mm.shape, self._corners, coding.patch, coding.pooling)
        pairs = zip(model.intensity_atoms, model.depth_atoms, strict=True)
        self._coders = [RegionCoder(coding, *pair, solver) for pair in pairs]

    def estimate(self, intensity: Floats, *, with_objective: bool = False) -> DepthEstimate:
        """Encode the (H, W) intensity alone, then alternate equation 5 with 1 or 6 until the depth converges."""
        normalizer, reference_mm = self.model.normalizer, self.model.reference_mm
        coding, face_mask = normalizer.coding, normalizer.regions.any(axis=0)
        regions = list(enumerate(zip(self._coders, self._corners, strict=True)))
        extract_intensity = partial(normalizer.extract_intensity_patches, normalizer.normalize_intensity(intensity))
        initial = [coder.encode_intensity(extract_intensity(corners)) for _, (coder, corners) in regions]
        solutions, terms = map(list, zip(*initial, strict=True))
        depth_mm, changes_mm = reference_mm, []
        for pass_index in range(coding.max_passes):
            decoded_patches, depth_image = [], normalizer.normalize_depth(depth_mm)
            for region, (coder, corners) in regions:
                run_checkpoint()
                depth_patches, offsets = normalizer.extract_depth_patches(depth_image, corners)
                if pass_index:
                    solutions[region] = coder.encode_depth(terms[region], depth_patches, solutions[region])
                decoded_patches.append(coder.decode_depth(solutions[region].codes, offsets))
            previous_mm, decoded_mm = depth_mm, normalizer.restore_depth_mm(self._pool(decoded_patches))
            depth_mm = (decoded_mm + coding.prior * reference_mm) / (1 + coding.prior)
            squared_change = np.square(depth_mm - previous_mm)[face_mask].sum()
            changes_mm.append(float(np.sqrt(squared_change / max(face_mask.sum(), 1))))
            if changes_mm[-1] < coding.settled_mm:
                break
        if not with_objective:
            return DepthEstimate(depth_mm, changes_mm, None)
        total = 0.0
        for region, (coder, corners) in regions:
            patches = extract_intensity(corners), normalizer.extract_depth_patches(depth_image, corners)[0]
            total += coder.compute_objective(*patches, terms[region], solutions[region].codes)
        return DepthEstimate(depth_mm, changes_mm, total)
