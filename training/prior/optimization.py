"""Optimises a network with Muon and AdamW."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

_WARMUP_STEPS = 50
_MOMENTUM, _NEWTON_SCHULZ_COEFFICIENTS = 0.95, (3.4445, -4.775, 2.0315)


@dataclass(frozen=True)
class Schedule:
    """The length, peak learning rate and weight decay of one optimisation."""

    steps: int
    learning_rate: float
    weight_decay: float


def optimize_network(
    network: nn.Module, compute_loss: Callable[[], Tensor], schedule: Schedule, matrices: Sequence[Tensor] = ()
) -> None:
    """Train `network`, and leave it in evaluation mode. `compute_loss` samples a batch and returns its loss.

    `matrices` are updated by Muon (Jordan et al. 2024), and the other parameters by AdamW. The learning rate rises,
    stays constant and then falls to zero.
    """
    momenta = [torch.zeros_like(matrix) for matrix in matrices]
    others = [value for value in network.parameters() if not any(value is matrix for matrix in matrices)]
    adamw = torch.optim.AdamW(others, eps=1e-12, weight_decay=0.01 if matrices else schedule.weight_decay, fused=True)
    network.train()
    for step in range(1, schedule.steps + 1):
        rate = schedule.learning_rate * min(step / _WARMUP_STEPS, 1, 1.3 * (1 - step / schedule.steps))
        adamw.param_groups[0]["lr"] = rate
        compute_loss().backward()
        adamw.step()
        with torch.no_grad():
            for matrix, momentum in zip(matrices, momenta, strict=True):
                direction = _orthogonalize(matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM))
                # This factor gives the update the RMS of AdamW's, so that both share one learning rate.
                scale = 0.2 * max(matrix.shape) ** 0.5
                matrix.mul_(1 - rate * schedule.weight_decay).sub_(direction, alpha=rate * scale)
        network.zero_grad()
    network.eval()


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Return approximately the nearest semi-orthogonal matrix, by five Newton-Schulz iterations."""
    is_tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], _NEWTON_SCHULZ_COEFFICIENTS
    result = matrix / (matrix.norm() + 1e-12)
    result = result.T if is_tall else result
    for _ in range(5):
        gram = result @ result.T
        result = torch.addmm(result, torch.addmm(gram, gram, gram, beta=b, alpha=c), result, beta=a)
    return result.T if is_tall else result
