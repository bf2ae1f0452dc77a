"""`generate_batch` and the batcher under it, against plain `generate` on each prompt alone."""

import pytest
import torch
import transformers
from transformers import ContinuousBatchingConfig, GenerationConfig

from hf_specgen import FallbackWarning, load_drafter
from hf_specgen.api import batch_generation
from hf_specgen.api.batcher import Batcher, Request
from hf_specgen.runner.flat_batch import FlatBatch

from ..engine.test_engine import DRAFTERS, plain, prompt
from ..support.oracle import blurred
from ..support.releases import speculating
from ..support.tiny import shared_model

OPENING = prompt(40, seed=9)
PROMPTS = [prompt(3), OPENING + prompt(5, 1), prompt(20, 2), OPENING + prompt(9, 3), OPENING, prompt(1, 4)]


def finish(batcher, *requests):
    batcher.waiting.extend(requests)
    most = 0
    while not batcher.is_idle:
        batcher.step()
        most = max(most, len(batcher.running))
    return most


@pytest.mark.parametrize(
    ("model_type", "source"),
    [
        *(("llama", name) for name in DRAFTERS),
        ("gemma3_text", "retrieval"),
        ("gpt2", "model"),
        *((hybrid, "retrieval") for hybrid in speculating("lfm2")),
    ],
)
def test_each_prompt_gets_its_own_text(model_type, source):
    model = shared_model(model_type)
    drafter, options = DRAFTERS[source](model), ContinuousBatchingConfig(max_requests_per_batch=3)
    ends = plain(model, PROMPTS[0])[4]
    config = GenerationConfig(max_new_tokens=14, eos_token_id=ends)
    results = model.generate_batch(PROMPTS, config, options, assistant_model=drafter)
    assert [one.generated_tokens for one in results.values()] == [
        plain(model, one, 14, eos_token_id=ends) for one in PROMPTS
    ]
    assert drafter.stats.tokens == sum(len(one.generated_tokens) for one in results.values())
    assert drafter.stats.accepted > 0 or source != "model"


@pytest.mark.usefixtures("stand_in")
def test_beside_graphs():
    model = shared_model("llama", num_hidden_layers=2)
    options = ContinuousBatchingConfig(max_requests_per_batch=2)
    results = model.generate_batch(
        PROMPTS, None, options, max_new_tokens=6, assistant_model=load_drafter(model, budget=4)
    )
    assert [one.generated_tokens for one in results.values()] == [plain(model, one, 6) for one in PROMPTS]


def test_the_result_is_that_of_transformers(llama):
    options = {"num_blocks": 16, "max_batch_tokens": 128, "return_logprobs": True}
    config = GenerationConfig(max_new_tokens=6, eos_token_id=2, do_sample=True, top_k=1, num_return_sequences=2)
    stock, ours = (
        llama.generate_batch(PROMPTS[:2], config, ContinuousBatchingConfig(**options), record_timestamps=True, **more)
        for more in ({}, {"assistant_model": load_drafter(llama, budget=4)})
    )
    assert list(ours) == ["req_0__child#0", "req_0", "req_1__child#0", "req_1"]
    assert list(stock) in (list(ours), ["req_0", "req_1"])  # Transformers 5.17 loses the copies
    for name in stock:
        one = ours[name]
        for field in ("request_id", "prompt_ids", "generated_tokens", "status", "error"):
            assert getattr(one, field) == getattr(stock[name], field)
        assert one.logprobs == pytest.approx(stock[name].logprobs, abs=1e-4)
        assert (type(one), len(one.timestamps)) == (type(stock[name]), len(one.generated_tokens))
        assert one.created_time <= one.lifespan[0] <= one.timestamps[0] <= one.lifespan[1]


def test_a_seed_repeats_and_copies_differ(llama):
    config = GenerationConfig(max_new_tokens=12, do_sample=True, num_return_sequences=3)
    drafter, found = load_drafter(llama, budget=4), []
    for _ in range(2):
        torch.manual_seed(1)
        found.append(
            [
                tuple(one.generated_tokens)
                for one in llama.generate_batch(PROMPTS[:1], config, assistant_model=drafter).values()
            ]
        )
    assert (found[0], len(set(found[0]))) == (found[1], 3)


def test_predictions_and_a_verifier(llama):
    drafter, answers = load_drafter(llama, blurred(llama), budget=12), [plain(llama, one) for one in PROMPTS[1:3]]
    config = GenerationConfig(max_new_tokens=12, do_sample=True, top_k=1, eos_token_id=0)
    results = llama.generate_batch(PROMPTS[1:3], config, assistant_model=drafter, prediction=answers, verifier="block")
    assert ([one.generated_tokens for one in results.values()], drafter.stats.passes) == (answers, 2)


def test_an_answer_ends_with_the_context_and_not_at_max_length():
    model = shared_model("llama", num_hidden_layers=1, max_position_embeddings=48)
    config, drafter = GenerationConfig(max_length=20, eos_token_id=0), load_drafter(model, budget=4)
    for count in (None, 100):
        (result,) = model.generate_batch([OPENING], config, max_new_tokens=count, assistant_model=drafter).values()
        assert result.generated_tokens == plain(model, OPENING, 8)


def test_a_bad_prompt_fails_alone(llama, caplog):
    drafter = load_drafter(llama, budget=4)
    results = llama.generate_batch([[], [4, 999], [4] * 10**5, [4]], max_new_tokens=3, assistant_model=drafter)
    assert [one.error is None for one in results.values()] == [False, False, False, True]
    assert ("do not fit" in results["req_2"].error, "3 of 4 requests failed" in caplog.text) == (True, True)
    assert llama.generate_batch([], assistant_model=drafter) == {}
    with pytest.raises(TypeError, match="list of lists of token ids"):
        llama.generate_batch(["text"], assistant_model=drafter)


def test_a_model_that_cannot_speculate_gets_the_stock_method(monkeypatch):
    model = shared_model("llama", num_hidden_layers=1)
    drafter, options = load_drafter(model, budget=4), ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=128)
    with (
        model.register_forward_hook(lambda _module, _inputs, output: output.logits.sum() and None),
        pytest.warns(FallbackWarning, match="hook"),
    ):
        assert model.generate_batch([[4]], None, options, max_new_tokens=2, assistant_model=drafter)[
            "req_0"
        ].generated_tokens


@pytest.mark.parametrize(
    ("asked", "quiet", "shown"), [(None, 60, False), (None, 0, True), (True, 60, True), (False, 0, False)]
)
def test_a_progress_bar_shows_on_long_work(llama, monkeypatch, capsys, asked, quiet, shown):
    monkeypatch.setattr(batch_generation, "QUIET_SECONDS", quiet)
    options = {} if asked is None else {"progress_bar": asked}
    llama.generate_batch(PROMPTS, max_new_tokens=2, assistant_model=load_drafter(llama, budget=4), **options)
    assert ("6/6" in capsys.readouterr().err) == shown


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
def test_shared_openings_and_earlier_turns_are_read_once_for_each_user(model_type):
    model = shared_model(model_type)
    with Batcher(model, load_drafter(model, budget=6), users=2) as batcher:
        first = [Request(OPENING + prompt(4, seed), 8, user=user) for seed, user in enumerate("aaab")]
        finish(batcher, *first)
        later = [Request(first[0].prompt + first[0].tokens + [5, 6], 8, user=user) for user in "ab"]
        finish(batcher, *later)
    assert [one.cached_tokens for one in first + later] == [0, 40, 40, 0, 51, 40]
    assert all(one.tokens == plain(model, one.prompt, 8) for one in first + later)


@pytest.mark.parametrize("options", [{}, {"source": "echo"}, {"source": "self"}])
def test_one_users_text_is_not_drafted_for_another(llama, options):
    with Batcher(llama, load_drafter(llama, budget=8, **options)) as batcher:
        requests = [Request(prompt(8), 30, user=user) for user in "aab"]
        for request in requests:
            finish(batcher, request)
    first, again, other = (request.stats for request in requests)
    assert first == other != again


def test_the_caches_memory_limits_the_running_requests_and_the_kept_prefixes(llama):
    with Batcher(llama, load_drafter(llama, budget=4)) as batcher:
        token_bytes = batcher._shared.batch.pools[0].slot_bytes
    with Batcher(llama, load_drafter(llama, budget=4), cache_bytes=600 * token_bytes) as batcher:
        requests = [Request(prompt(60, seed), 5) for seed in range(6)]
        assert finish(batcher, *requests) == 2
        assert 0 < batcher._prefixes[None].nbytes <= 150 * token_bytes
        with pytest.raises(ValueError, match="do not fit in the KV cache, which holds 322"):
            batcher.check(prompt(300), 23)
    assert all(one.tokens == plain(llama, one.prompt, 5) for one in requests)


def test_a_failed_pass_ends_the_running_requests_and_no_later_one(llama, monkeypatch):
    requests = [Request(prompt(20, seed), 5) for seed in range(3)]
    with Batcher(llama, load_drafter(llama, budget=4), most_running=2) as batcher:
        batcher.waiting.extend(requests)
        batcher.step()
        with monkeypatch.context() as patch:
            patch.setattr(FlatBatch, "_commit", lambda *_: 1 / 0)
            batcher.step()
        finish(batcher)
    assert [type(one.error) for one in requests] == [ZeroDivisionError, ZeroDivisionError, type(None)]
    assert requests[2].tokens == plain(llama, requests[2].prompt, 5)


def test_an_encoder_decoder_model_is_named_as_the_cause():
    model = shared_model("t5", auto=transformers.AutoModelForSeq2SeqLM)
    with pytest.raises(Exception, match="needs a decoder-only model"):
        Batcher(model, load_drafter(model, budget=4))
