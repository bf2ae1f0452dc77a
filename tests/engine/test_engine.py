"""Sequences that come and go, against plain `generate` on each of them alone."""

import copy
import gc
import weakref

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_specgen import NextTokenDrafter, load_drafter
from hf_specgen.api.engines import open_engine
from hf_specgen.drafters.custom import our_drafter
from hf_specgen.engine import Sampler, Sequence
from hf_specgen.runner import ModelRunner, Unsupported, workspace
from hf_specgen.verifiers.match import MatchVerifier

from ..support.networks import network_drafter
from ..support.tiny import random_prompts, shared_model, tiny_model


def prompt(length, seed=0):
    return random_prompts([length], seed)["input_ids"][0].tolist()


def sequence(tokens, count=12, criteria=(), processors=(), **sampling):
    criteria = [transformers.MaxLengthCriteria(len(tokens) + count), *criteria]
    return Sequence(tokens, Sampler(torch.tensor([tokens]), criteria, processors, **sampling), MatchVerifier())


def plain(model, tokens, count=12, **options):
    return model.generate(torch.tensor([tokens]), max_new_tokens=count, **options)[0, len(tokens) :].tolist()


def finish(engine):
    rounds = []
    while not engine.is_idle:
        rounds.append(engine.step())
    return rounds


DRAFTERS = {
    "retrieval": lambda model: load_drafter(model, budget=6),
    "measured": load_drafter,
    "echo": lambda model: load_drafter(model, "echo", budget=6, exit_layer=4),
    "model": lambda model: load_drafter(model, model, budget=6),
    "eagle3": lambda model: network_drafter("eagle3", model, budget=6),
    "no kernels": lambda model: load_drafter(model, model, budget=6, kernels=False),
}


@settings(max_examples=30)
@given(
    model_type=st.sampled_from(["llama", "gemma3_text", "gpt2"]),
    source=st.sampled_from(list(DRAFTERS)),
    # The prompt's length, the answer's, the step at which it joins, and any at which it is aborted.
    requests=st.lists(
        st.tuples(
            st.sampled_from([1, 5, 40, 90]), st.integers(1, 14), st.integers(0, 6), st.none() | st.integers(0, 9)
        ),
        min_size=1,
        max_size=5,
    ),
    prefill_tokens=st.sampled_from([7, 50, 1024]),
)
def test_sequences_join_and_leave_between_steps(model_type, source, requests, prefill_tokens):
    model = shared_model(model_type)
    sequences = [sequence(prompt(length, seed), count) for seed, (length, count, *_) in enumerate(requests)]
    with open_engine(model, DRAFTERS[source](model)) as engine:
        engine._prefill_tokens = prefill_tokens
        for step in range(16):
            for one, (*_, joins, stays) in zip(sequences, requests, strict=True):
                if step == joins:
                    engine.add(one)
                if stays is not None and step == joins + stays:
                    engine.abort(one)
            engine.step()
        finish(engine)
        assert not any(pool.regions for pool in engine.batch.pools)
    for one, (_, count, _, stays) in zip(sequences, requests, strict=True):
        assert (one.finished, one.error) == (True, None)
        assert one.tokens == plain(model, one.prompt, count)[: len(one.tokens) if stays is not None else None]


def test_a_late_sequence_has_its_drafts_accepted_and_its_prompt_shares_a_pass(llama):
    early, late = sequence(prompt(9), 30), sequence(prompt(50, 1), 21)
    with open_engine(llama, load_drafter(llama, llama, budget=5, shape="chain")) as engine:
        engine.add(early)
        engine.step()
        engine.add(late)
        rounds = finish(engine)
    assert [len(one.tokens[early.key]) for one in rounds[:3]] == [1, 5, 5]
    assert [len(one.tokens[late.key]) for one in rounds if late.key in one.tokens] == [1, 5, 5, 5, 5]


def test_each_sequence_has_its_own_processors_random_numbers_and_stop_rule(llama):
    tokens = prompt(8)
    end = plain(llama, tokens)[4]
    penalised = sequence(tokens, processors=[transformers.RepetitionPenaltyLogitsProcessor(3.0)])
    stopped = sequence(tokens, criteria=[transformers.EosTokenCriteria(end)])
    sampled = [sequence(tokens, do_sample=True, generator=torch.Generator().manual_seed(seed)) for seed in (1, 2)]
    drafter, state = load_drafter(llama, llama, budget=8), torch.get_rng_state()
    with open_engine(llama, drafter) as engine:
        for one in (penalised, stopped, *sampled):
            engine.add(one)
        finish(engine)
    assert torch.equal(torch.get_rng_state(), state)
    assert penalised.tokens == plain(llama, tokens, repetition_penalty=3.0)
    assert stopped.tokens == plain(llama, tokens, eos_token_id=end)
    for seed, one in enumerate(sampled, start=1):
        torch.manual_seed(seed)
        assert one.tokens == plain(llama, tokens, do_sample=True, top_k=0)


class Fussy(NextTokenDrafter):
    def suggest(self, tokens):
        if tokens[0] == 7 and len(tokens) > 6:
            raise ZeroDivisionError
        return {5: 0.5}


@pytest.mark.parametrize("place", ["processor", "criterion", "streamer", "drafter"])
def test_an_error_ends_only_its_own_sequence(llama, place):
    calls = []

    class Faulty:
        def put(self, _tokens):
            calls.append(1)
            return 1 / (4 - len(calls))

        def __call__(self, ids, scores):
            self.put(ids)
            return scores if place == "processor" else torch.tensor([False])

    parts = {"processor": {"processors": [Faulty()]}, "criterion": {"criteria": [Faulty()]}}
    parts |= {"streamer": {"streamer": Faulty()}, "drafter": {}}
    first, faulty, last = sequence([5, 6]), sequence([7 if place == "drafter" else 8, 9], **parts[place]), sequence([9])
    with open_engine(llama, our_drafter(Fussy(llama, budget=2))) as engine:
        for one in (first, faulty, last):
            engine.add(one)
        finish(engine)
    assert isinstance(faulty.error, ZeroDivisionError)
    assert faulty.finished
    assert 0 < len(faulty.tokens) < 12
    assert [(one.error, one.tokens) for one in (first, last)] == [
        (None, plain(llama, one.prompt)) for one in (first, last)
    ]


@pytest.mark.parametrize(
    ("tokens", "count", "words"), [([5, 96], 3, "from 0 to 95"), ([-1], 3, "from 0 to 95"), ([5], 600, "512 positions")]
)
def test_a_sequence_that_would_break_a_pass_is_refused(llama, tokens, count, words):
    with open_engine(llama, load_drafter(llama, budget=4)) as engine:
        with pytest.raises(ValueError, match=words):
            engine.add(sequence(tokens, count))
        engine.add(good := sequence([5]))
        with pytest.raises(ValueError, match="once"):
            engine.add(good)
        finish(engine)
    assert good.tokens == plain(llama, [5])


def test_a_model_that_needs_padding_has_no_open_engine():
    model = shared_model("bloom")
    with pytest.raises(Unsupported, match="cannot join"):
        open_engine(model, load_drafter(model, budget=4))


def test_buffers_are_kept_between_calls_until_they_are_released(monkeypatch):
    model, allocations, allocate = tiny_model(), [], workspace.KVPool._allocate
    draft = copy.deepcopy(model)
    drafter, runners = load_drafter(model, draft, budget=4), [ModelRunner.of(one) for one in (model, draft)]
    options = {**random_prompts([12, 30]), "max_new_tokens": 9}
    expected = model.generate(**options, assistant_model=drafter)
    assert all(runner.kept_bytes > 0 for runner in runners)
    monkeypatch.setattr(workspace.KVPool, "_allocate", lambda *own: allocations.append(own[1]) or allocate(*own))
    assert torch.equal(model.generate(**options, assistant_model=drafter), expected)
    assert not allocations

    drafter.release()
    assert [runner.kept_bytes for runner in runners] == [0, 0]
    monkeypatch.setattr(workspace, "KEPT_BYTES", 1000)
    assert torch.equal(model.generate(**options, assistant_model=drafter), expected)
    assert allocations
    assert [runner.kept_bytes for runner in runners] == [0, 0]


def test_neither_the_runner_nor_the_drafter_keeps_the_model_alive():
    model = tiny_model()
    drafter = load_drafter(model)
    model.generate(**random_prompts(), max_new_tokens=4, assistant_model=drafter)
    alive = [weakref.ref(one) for one in (model, ModelRunner.of(model), model.lm_head.weight)]
    del model
    gc.collect()
    assert [one() for one in alive] == [None] * 3
    drafter.release()
