"""What the three ways of drafting beside the target share: asks go out, and replies come back as chains."""

from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import torch

from ...core.draft_budget import Candidates, DraftBudget
from ...core.protocols import DraftRequest, VerifyResult
from ...core.stats import Waits
from ...core.top_k import NO_TOKENS
from ...core.tree import DraftDistribution, TokenPath, Tree
from ...runner import Batch
from ..base import DraftState
from ..best_first import grow_tree
from ..proposer import Proposer
from .messages import Answer, Ask, Reply, Sampling, Step
from .times import MOST_DEPTH

if TYPE_CHECKING:
    from .drafter import RemoteDrafter

PROMPT_TOKENS = 32  # an ask with more new tokens than this may be late without a fault


class RemoteState(DraftState):
    max_depth, branches = MOST_DEPTH, False

    def __init__(self, request: DraftRequest, drafter: "RemoteDrafter") -> None:
        super().__init__(request)
        self._connection, self._rates = drafter.connection, drafter.memory
        self.key, self.sent = drafter.connection.new_key(), 0
        self.ask: Ask | None = None  # the newest
        self.reply: Reply | None = None
        self.last_length = 0  # of the text before the latest pass

    @property
    def draft(self) -> list[Step] | None:
        """A draft is found by the exact text before it, so a stale reply is never mistaken for a fresh one."""
        if self.reply is None or self.reply.drafts is None:
            return None
        return self.reply.drafts.get(tuple(self.tokens[self.reply.length :]))

    @property
    def expects_draft(self) -> bool:
        """Whether the reply to its newest ask could hold one."""
        if self.ask is None:
            return False
        outcome, fan_out = tuple(self.tokens[self.ask.length :]), self.ask.fan_out
        if not fan_out or not outcome:
            return not fan_out and not outcome
        accepted = len(outcome) - 1
        return outcome[:-1] == self.ask.under_test[:accepted] and fan_out[accepted] > 0

    def take(self, reply: Reply) -> None:
        if self.reply is None or reply.length >= self.reply.length:
            self.reply = reply
        if reply.drafts is None:
            self.sent = 0

    def candidates(self, path: TokenPath) -> Candidates:
        return self._rates.candidates(self.predicted.get(path, NO_TOKENS))

    def learn(self, result: VerifyResult) -> None:
        self._rates.learn(self.predicted, result.tokens)
        self.last_length = len(self.tokens)

    def close(self) -> None:
        if self.ask is not None:
            self._connection.end(self.key)


class _Call(NamedTuple):
    future: "Future[Answer]"
    asks: dict[RemoteState, Ask]
    start: float


class RemoteProposer(Proposer):
    """By itself it drafts and then verifies, in turns. Subclasses ask sooner."""

    drafter: "RemoteDrafter"

    def __init__(self, drafter: "RemoteDrafter", target: Batch | None) -> None:
        super().__init__(drafter, target)
        self.branches, self.connection, self.times = False, drafter.connection, drafter.times
        self._calls: list[_Call] = []
        self._waits, self._submitted = Waits(), 0.0
        self.drafted: list[int] = []  # the sequences that had a budget in this round

    def waits_for(self, missing: int, sequences: int) -> bool:
        """Whether the batch waits for fresh drafts, when so many of its sequences have none."""
        return True

    def propose(self, budgets: Mapping[int, DraftBudget]) -> dict[int, Tree | Exception]:
        start, states, self.drafted = perf_counter(), [self.states[key] for key in budgets], list(budgets)
        self.collect([state for state in states if state.expects_draft])
        asked_ahead = [state for state in states if self.was_asked_ahead(state)]
        hits = sum(state.draft is not None for state in asked_ahead)
        self.count_hits(asked_ahead)
        missing = [state for state in states if state.draft is None]
        if missing and self.waits_for(len(missing), len(states)):
            for _ in range(2):  # the first reply may only say that the drafter has lost the text
                self.send({state: self.ask(state) for state in missing})
                self.collect(missing)
                missing = [state for state in missing if not state.sent]
        self._waits = Waits(hits, len(asked_ahead) - hits, perf_counter() - start)
        return {key: self._chain(self.states[key], budget) for key, budget in budgets.items()}

    def was_asked_ahead(self, state: RemoteState) -> bool:
        return False

    def count_hits(self, states: list[RemoteState]) -> None:
        """Called with those that were asked for ahead, once their replies are in."""

    def submit(self, trees: Mapping[int, Tree]) -> Waits:
        waits, self._waits, self.drafted, self._submitted = self._waits, Waits(), [], perf_counter()
        return waits

    def observe(self, key: int, result: VerifyResult) -> None:
        if self._submitted and self.states[key].ask is not None:
            self.times.verifying.add(perf_counter() - self._submitted)
        self._submitted = 0.0
        self.times.count_drafts(len(result.tree) - 1, len(result.path) - 1)
        self.states[key].observe(result)

    def ask(self, state: RemoteState, under_test: TokenPath = (), fan_out: tuple[int, ...] = ()) -> Ask:
        drafter, request, sampling = self.drafter, state.request, None
        if request.sampling is not None:
            device = "cpu" if request.generator is None else request.generator.device
            seed = int(torch.randint(2**62, (), generator=request.generator, device=device))
            sampling = Sampling(replace(request.sampling, device_rule=None), seed)
        sizes = drafter.depth(), drafter.vocabulary_size, drafter.context
        return Ask(state.key, state.sent, state.tokens[state.sent :], *sizes, under_test, fan_out, sampling)

    def send(self, asks: dict[RemoteState, Ask]) -> None:
        if asks and self.connection.is_up:
            self._calls.append(_Call(self.connection.send(list(asks.values())), asks, perf_counter()))
            for state, ask in asks.items():
                state.ask, state.sent = ask, ask.length

    @property
    def is_busy(self) -> bool:
        return any(not call.future.done() for call in self._calls)

    def collect(self, needed: Collection[RemoteState]) -> None:
        """Takes the replies that have come, and waits for those to the newest asks of the `needed`."""
        awaited = [call for call in self._calls if any(call.asks.get(state, 0) is state.ask for state in needed)]
        if self.connection.is_up and self._is_late(awaited):
            reads_prompt = any(len(ask.tokens) > PROMPT_TOKENS for ask in _asks_of(self._calls))
            self.connection.pause(None if reads_prompt else f"took over {self.drafter.timeout} s to reply")
            self._calls = [call for call in self._calls if call.future.done()]
        for call in [call for call in self._calls if call.future.done()]:
            self._calls = [one for one in self._calls if one is not call]
            if (answer := self.connection.answer_of(call.future)) is not None:
                self._take(call, answer, was_awaited=any(call is one for one in awaited))

    def _is_late(self, awaited: list[_Call]) -> bool:
        """A call that no round waits for has as long as if the next round did."""
        if wait([call.future for call in awaited], self.drafter.timeout).not_done:
            return True
        oldest = perf_counter() - self.drafter.timeout - self.times.verifying.value
        return any(call.start < oldest and not call.future.done() for call in self._calls)

    def _take(self, call: _Call, answer: Answer, was_awaited: bool) -> None:
        states, ask = {state.key: state for state in self.states.values()}, next(iter(call.asks.values()))
        for reply in answer.replies:
            if reply.key in states:
                states[reply.key].take(reply)
        if all(len(one.tokens) <= PROMPT_TOKENS for one in call.asks.values()):
            waited = perf_counter() - call.start if was_awaited else None
            self.times.count_call(ask.depth, bool(ask.fan_out), answer.seconds, waited)

    def _chain(self, state: RemoteState, budget: DraftBudget) -> Tree:
        steps = (state.draft or [])[: budget.chain_length]
        if state.request.sampling is None:
            tokens = tuple(step.token for step in steps)
            state.predicted = {tokens[:depth]: (step.listed, step.probs) for depth, step in enumerate(steps)}
            return grow_tree(state.tokens[-1], state.candidates, replace(budget, branches=False))
        # The length of a sampled draft must not depend on its tokens.
        assert self._target is not None
        tree, chance = Tree.root(state.tokens[-1]), 1.0
        for parent, (step, least) in enumerate(zip(steps, budget.min_probs, strict=False)):
            if (chance := chance * self.times.acceptance) <= least:
                break
            tree.distributions[parent] = _distribution(step, self._target)
            tree.add(parent, step.token, chance)
        return tree


def _asks_of(calls: Iterable[_Call]) -> list[Ask]:
    return [ask for call in calls for ask in call.asks.values()]


def _distribution(step: Step, target: Batch) -> DraftDistribution:
    dense = torch.tensor([[-torch.inf], [0.0]]).repeat(1, target.vocabulary_size)
    dense[:, list(step.listed)] = torch.tensor([step.logits, step.probs])
    logits, probs = dense.to(target.device)
    return DraftDistribution(logits, probs, [step.token] * step.is_sampled)
