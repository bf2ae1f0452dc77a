"""The multi-token-prediction head in a model's own checkpoint, as a tree drafter."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...checkpoints import Contents
from ...hf.ragged_attention import Ragged
from ...hf.versions import CACHE_NAMES
from ...runner.layers import Halt
from ...utils.text import first_sentence
from ..network.stepwise import Step, StepwiseDrafter, attention_backend_for


class MtpDrafter(StepwiseDrafter):
    """Multi-token prediction (DeepSeek-V3, arXiv 2412.19437). Lossless. As in vLLM, its one layer drafts every depth.

    Keys and values differ in size under latent attention, so they are kept side by side in one tensor.
    """

    method = "mtp"

    def __init__(self, model: Any, *arguments: Any, **retrieval: Any) -> None:
        super().__init__(model, *arguments, **retrieval)
        try:
            self._try_a_step()
        except (AttributeError, TypeError, LookupError, RuntimeError) as error:  # such as sparse attention's indexer
            raise ValueError(
                f"The attention of this {type(model).__name__}'s head cannot take drafts ({first_sentence(error)}): "
                "use the source 'self' or 'retrieval'."
            ) from error

    @torch.no_grad()
    def _try_a_step(self) -> None:
        states = self.shared.embedding[:1]
        zero = states.new_zeros(1, dtype=torch.long)
        mask = Ragged([zero[None] == 0], "sdpa")
        self.modules.network(states, zero, zero, self.shared, attention_mask=mask, **_cache(lambda *new: new))

    def keys_values(self, network: Any, aux_states: Tensor, following: Tensor, positions: Tensor) -> Tensor:
        """With only one layer they depend only on the inputs, so the layer is halted once it has made them."""
        found = []

        def halt(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            found.append(torch.cat([keys, values], dim=-1))
            raise Halt

        with suppress(Halt):
            network(aux_states, following, positions, self.shared, attention_mask=None, **_cache(halt))
        return found[0]

    def step(self, network: Any, step: Step) -> tuple[Tensor, Tensor]:
        # The text's last token is the root, which runs again.
        masks = [
            torch.nn.functional.pad(step.ancestors(one), (len(one.cache) - 1, 0), value=True) for one in step.paths
        ]

        def update(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
            parts = []
            for state, new in zip(step.paths, torch.cat([keys, values], dim=-1).split(step.sizes, dim=2), strict=True):
                earlier = state.scratch.keys_values
                state.scratch.keys_values = new if earlier is None else torch.cat([earlier, new], dim=2)
                parts += [state.cache.keys_values[:, :, :-1].to(new), state.scratch.keys_values]
            size = keys.shape[-1]
            return torch.cat([one[..., :size] for one in parts], 2), torch.cat([one[..., size:] for one in parts], 2)

        mask = Ragged(masks, attention_backend_for(next(iter(step.paths)), self.config))
        states = network(step.states, step.tokens, step.positions, self.shared, attention_mask=mask, **_cache(update))
        return states, states

    def contents(self) -> Contents:
        """The head itself stays in the model's checkpoint."""
        return self._contents_without_network()


class _Cache:
    def __init__(self, update: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        self._update = update

    def update(self, keys: Tensor, values: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._update(keys, values)


def _cache(update: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> dict[str, _Cache]:
    return {CACHE_NAMES[0]: _Cache(update)}
