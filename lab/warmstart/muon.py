"""Muon (Jordan et al., 2024): momentum whose singular values are all brought near 1.

torch has it too, but computes in bfloat16, which many CPUs can only emulate slowly.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


class Muon:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._momenta = {weight: torch.zeros_like(weight) for weight in weights if weight.ndim == 2}

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Moves the matrices and uses up their gradients, so that another optimiser skips them."""
        for weight, momentum in self._momenta.items():
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 0.05)
            weight -= rate * _orthogonalised(weight.grad.lerp(momentum, 0.95))
            weight.grad = None


def _orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):  # Newton-Schulz, with Muon's coefficients
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x
