"""Adam in the eigenbasis of each matrix's gradients: SOAP (arXiv 2409.11321), rotating only one side.

Hidden states and embeddings have a few directions of very large variance, which would dominate plain Adam's updates.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

LONGEST_AXIS = 1024  # the cost of the eigendecomposition is cubic in this size
SAMPLE_EVERY, TURN_EVERY = 4, 32


def can_rotate(weights: Iterable[Tensor]) -> bool:
    return all(min(one.shape) <= LONGEST_AXIS for one in weights if one.ndim == 2)


class RotatedAdam(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor], betas: tuple[float, float], weight_decay: float) -> None:
        super().__init__(weights, {"lr": 0.0, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(self._direction(weight, *group["betas"]), alpha=group["lr"])

    def _direction(self, weight: Any, fast: float, slow: float) -> Tensor:
        by_outputs = weight.ndim == 2 and weight.shape[1] > LONGEST_AXIS
        gradient, state = weight.grad.T if by_outputs else weight.grad, self.state[weight]
        if not state:
            state.update(step=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
        state["step"] += 1
        rotates = gradient.ndim == 2 and gradient.shape[1] <= LONGEST_AXIS
        if rotates:
            _follow_axes(state, gradient)
            gradient = gradient @ state["axes"]
        mean = state["mean"].lerp_(gradient, 1 - fast)
        square = state["square"].mul_(slow).addcmul_(gradient, gradient, value=1 - slow)
        unbiased = (1 - fast ** state["step"]) / (1 - slow ** state["step"]) ** 0.5
        direction = mean / square.sqrt().add_(1e-9).mul_(unbiased)
        if rotates:
            direction = direction @ state["axes"].T
        return direction.T if by_outputs else direction


def _follow_axes(state: dict[str, Any], gradient: Tensor) -> None:
    step = state["step"]
    if step < SAMPLE_EVERY or step % SAMPLE_EVERY == 0:
        state["scatter"] = 0.9 * state.get("scatter", 0) + gradient.T @ gradient
    if step % TURN_EVERY == 0 or (step < TURN_EVERY and step.bit_count() == 1):
        scatter = state["scatter"].cpu().double()  # in float32 the solver can fail on repeated eigenvalues
        axes = torch.linalg.eigh(scatter).eigenvectors.to(gradient)
        if "axes" in state:
            turn = state["axes"].T @ axes
            state.update(mean=state["mean"] @ turn, square=state["square"] @ turn.square())
        state["axes"] = axes
