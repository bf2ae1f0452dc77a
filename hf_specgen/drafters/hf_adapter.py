"""Any of our drafters as a `CandidateGenerator`, which Transformers' own assisted loop can run."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation.candidate_generator import CandidateGenerator

from ..core.draft_budget import DraftBudget
from ..core.protocols import DraftRequest, VerifyResult
from ..core.top_k import TOP, top_k_of
from ..core.tree import Tree
from ..hf.versions import INDEXES_HIDDEN_STATES
from ..runner.aux_states import joined
from .base import Drafter
from .guided_proposer import GuidedProposer


class DrafterCandidateGenerator(CandidateGenerator):
    """For one sequence. That loop verifies only chains."""

    num_drafting_tokens = 8

    def __init__(self, drafter: Drafter[Any], prompt: list[int]) -> None:
        self._layers, self._proposer = drafter.aux_layers, GuidedProposer(drafter, None)
        self._proposer.add(0, DraftRequest(prompt))
        self._chain = Tree.root(prompt[-1])
        self._result: VerifyResult | None = None  # of the last pass, whose hidden states come only with the next call
        self._has_read_prompt = False
        if self._layers:
            self.requires_model_outputs = True
            self.model_kwargs_overrides = {
                "output_hidden_states": list(self._layers) if INDEXES_HIDDEN_STATES else True
            }

    def get_candidates(self, input_ids: Any, **kwargs: Any) -> Any:
        if (result := self._result) is not None:
            if self._layers and (states := joined(kwargs["model_outputs"].hidden_states, self._layers)) is not None:
                result = result._replace(aux_states=states[0, : len(result.path) if self._has_read_prompt else None])
            self._proposer.observe(0, result)
            self._has_read_prompt = True
        self._proposer.catch_up()
        chain = self._proposer.propose({0: DraftBudget.fixed(self.num_drafting_tokens + 1, branches=False)})[0]
        if isinstance(chain, Exception):
            raise chain
        self._chain = chain
        return torch.cat([input_ids, input_ids.new_tensor([chain.tokens[1:]])], dim=-1), None

    def update_candidate_strategy(self, input_ids: Any, scores: Tensor, num_matches: int) -> None:
        count = int(num_matches) + 1
        tokens = input_ids[0, -count:].tolist()
        self._result = VerifyResult(self._chain, list(range(count)), tokens, top_k_of(scores[0], TOP))
