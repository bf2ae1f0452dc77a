"""Puts an engine together from a model and a drafter."""

from typing import Any

from ..drafters.base import Drafter
from ..drafters.first_rank import FirstRankProposer
from ..drafters.guided_proposer import GuidedProposer
from ..engine import Engine
from ..engine.scheduler import MeasuredScheduler, Scheduler
from ..hf.generate_call import Call
from ..hf.ranks import Ranks
from ..runner import Unsupported
from ..runner.flat_batch import PREFILL_TOKENS
from ..verifiers import Verifier


def open_engine(model: Any, drafter: Drafter[Any], call: Call | None = None) -> Engine:
    """Raises `Unsupported` if the model or the call cannot speculate.

    Without a `call`, the engine starts empty, and any sequence can be added to it for as long as it is open.
    """
    runner = drafter.runner_for(model)
    runner.check_target(call)
    batch = drafter.open_batch(runner, call)
    if drafter.settings.budget is None:
        cost = runner.pass_cost(type(batch), batch.call)
        scheduler: Scheduler = MeasuredScheduler(cost, drafter.history, batch.is_padded, waits_for_all=call is not None)
    else:
        scheduler = Scheduler(int(drafter.settings.budget))
    # `prefill_chunk_size` is the user's limit on memory, for each row.
    chunk = call and call.config.prefill_chunk_size and call.config.prefill_chunk_size * len(call.input_ids)
    chunk, ranks = min(chunk or PREFILL_TOKENS, PREFILL_TOKENS), Ranks.of(model)
    if not ranks.is_first:
        return Engine(batch, GuidedProposer(drafter, None), Scheduler(1), chunk)
    return Engine(batch, (FirstRankProposer if ranks.are_several else GuidedProposer)(drafter, batch), scheduler, chunk)


def check_verifier(verifier: Verifier, model: Any, drafter: Drafter[Any]) -> None:
    """Refuses one that needs sampled drafts and does not fit this drafter or model."""
    if verifier.draft_sampling is not None:
        check_ranks(verifier, model)
        drafter.check_can_sample()
        verifier.check(model, drafter.hidden_size)


def check_ranks(verifier: Verifier, model: Any) -> None:
    if verifier.draft_sampling is not None and Ranks.of(model).are_several:
        raise Unsupported("only one rank drafts, and the others would lack its random numbers: use the match rule")
