"""The one-sided SOAP optimizer (Vyas et al. 2024): Adam in the basis where a layer's inputs are uncorrelated.

Adam scales each weight's step by that weight's own gradients. A layer's inputs are correlated, so a few directions
dominate each step. In the eigenbasis of the gradient covariance, all directions are learned at the same rate.
"""

from typing import Any, override

import torch
from torch import Tensor

_COVARIANCE_UPDATE_INTERVAL = 3  # in steps
_COVARIANCE_DECAY = 0.95  # per covariance update
_EARLY_BASIS_UPDATE_STEPS = (1, 10, 25)
_BASIS_UPDATE_INTERVAL = 50  # in steps


class Soap(torch.optim.AdamW):
    """Applies SOAP to the parameter groups that have ``rotated=True``, and AdamW to all others.

    The parameters of a rotated group must be matrices with shape [outputs, inputs].
    """

    @override
    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group.get("rotated") else ():
                _update_weight(weight, self.state[weight], group)
                weight.grad = None  # so that AdamW skips it
        super().step()


def _update_weight(weight: Tensor, state: dict[str, Tensor], group: dict[str, Any]) -> None:
    """Apply one SOAP step to `weight`.

    In `state`, ``mean`` and ``square`` are Adam's first and second moments, expressed in ``basis`` [inputs, inputs].
    """
    gradient = weight.grad
    assert gradient is not None
    if not state:
        identity = torch.eye(weight.shape[1], device=weight.device)
        state.update(step=torch.zeros(()), basis=identity, covariance=torch.zeros_like(identity))
        state.update(mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
    step = int(state["step"].add_(1))
    if step % _COVARIANCE_UPDATE_INTERVAL == 1:
        state["covariance"].addmm_(gradient.T, gradient, beta=_COVARIANCE_DECAY)
    if step in _EARLY_BASIS_UPDATE_STEPS or step % _BASIS_UPDATE_INTERVAL == 0:
        _update_basis(state)

    beta1, beta2 = group["betas"]
    rotated_gradient = gradient @ state["basis"]
    state["mean"].lerp_(rotated_gradient, 1 - beta1)
    state["square"].lerp_(rotated_gradient.square(), 1 - beta2)
    direction = state["mean"] / state["square"].sqrt().add_(group["eps"])
    step_size = group["lr"] * (1 - beta2**step) ** 0.5 / (1 - beta1**step)
    weight.addmm_(direction, state["basis"].T, beta=1 - group["lr"] * group["weight_decay"], alpha=-step_size)


def _update_basis(state: dict[str, Tensor]) -> None:
    """Recompute the eigenbasis of the covariance, and convert both moments to it."""
    # In single precision, the eigendecomposition can fail to converge.
    basis = torch.linalg.eigh(state["covariance"].double()).eigenvectors.float().contiguous()
    rotation = state["basis"].T @ basis
    state.update(basis=basis, mean=state["mean"] @ rotation, square=state["square"] @ rotation.square())
