"""SSD, MineDraft and SPECTRE, with their worker in this process."""

import copy

import pytest
import torch

from hf_specgen import load_drafter
from hf_specgen.drafters.remote import ahead
from hf_specgen.drafters.remote.messages import Ask
from hf_specgen.drafters.remote.times import Median, Rate, Times
from hf_specgen.drafters.remote.worker import DraftWorker, compressed, guesses, saguaro
from hf_specgen.drafters.ssd.drafter import rounded, shares

from ...support.oracle import assert_same_output, blurred, left_padding
from ...support.remote import remote_drafter
from ...support.tiny import VOCABULARY, random_prompts, tiny_model
from ...verifiers.sampling import all_texts, chances, distance, next_probs, pair

KINDS = ["ssd", "minedraft", "spectre"]


def checked(model, drafter, lengths=(12,), **options):
    inputs = {**random_prompts(lengths), "max_new_tokens": 30, "return_dict_in_generate": True, **options}
    torch.manual_seed(3)
    plain = model.generate(**inputs)
    torch.manual_seed(3)
    output = model.generate(**inputs, assistant_model=drafter)
    assert_same_output(output, plain, padding=left_padding(inputs["attention_mask"]))
    return output.speculation


def greedy(model, tokens, count, **more):
    return model.generate(torch.tensor([tokens]), max_new_tokens=count, **more)[0, len(tokens) :].tolist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("lengths", "options"), [([1], {}), ([12], {"do_sample": True, "top_k": 2}), ([12, 5, 40], {})]
)
def test_the_text_is_the_plain_one_and_ended_sequences_free_their_state(llama, kind, lengths, options):
    drafter = remote_drafter(kind, llama, blurred(llama), mode="parallel")
    assert checked(llama, drafter, lengths, **options).accepted > 2 * len(lengths)
    assert not drafter.connection.link.worker.texts


@pytest.mark.parametrize("kind", KINDS)
def test_default_settings_and_rows_in_step(llama, kind, steady_machine):
    drafter = remote_drafter(kind, llama, copy.deepcopy(llama), budget=None)
    assert checked(llama, drafter, [12, 5], output_scores=True).tokens_per_row_pass > 1.8


@pytest.mark.parametrize("kind", ["ssd", "spectre"])
def test_a_twin_always_hits_and_an_unrelated_model_hardly_ever(llama, kind):
    twin = checked(llama, remote_drafter(kind, llama, copy.deepcopy(llama), mode="parallel"), max_new_tokens=32)
    assert (twin.hits, twin.misses, twin.passes) == (6, 0, 8)
    other = checked(llama, remote_drafter(kind, llama, tiny_model(seed=4), mode="parallel"))
    assert other.misses > 3 * other.hits


def test_ssd_hits_more_often_with_more_guesses_and_every_hit_is_a_fresh_draft(llama):
    draft = blurred(llama, 0.08)
    few, many = (
        checked(llama, remote_drafter("ssd", llama, draft, fan_out=n, mode="parallel"), [12, 7]) for n in (2, 24)
    )
    assert 0 < few.hit_rate < many.hit_rate - 0.2
    text = random_prompts([12, 7])["input_ids"][0].tolist()
    for one in [one for one in many.rounds if 0 in one.trees][:8]:
        assert len(one.trees[0]) == 1 or one.trees[0].tokens[1:] == greedy(draft, text, len(one.trees[0]) - 1)
        text += one.tokens[0]


def test_the_fan_out_follows_each_outcomes_probability():
    assert shares(0.8, 3, 16) == pytest.approx([3.73, 3.33, 2.98, 5.96], abs=0.006)
    assert rounded(shares(0.8, 3, 16)) == (4, 3, 3, 6)


def test_a_rejected_token_is_never_guessed():
    assert guesses(torch.tensor([[3.0, 2, 1, 0]] * 2), (0,), (2, 2)) == [(1,), (2,), (0, 0), (0, 1)]


def test_saguaro_sampling_scales_the_likeliest_tokens():
    assert saguaro(torch.tensor([0.5, 0.3, 0.15, 0.05]), 2, 0.25).tolist() == pytest.approx(
        [5 / 16, 3 / 16, 3 / 8, 1 / 8]
    )


@pytest.mark.parametrize(
    ("kind", "rule", "options"),
    [
        ("ssd", "multi-draft", {"fan_out": 1, "saguaro": 0.3, "mode": "parallel"}),
        ("spectre", "block", {"mode": "parallel"}),
        ("ssd", "block", {"fan_out": 1, "saguaro": 0.5}),
    ],
)
@pytest.mark.slow
def test_sampled_drafts_give_exactly_the_targets_distribution_on_hits_and_misses(kind, rule, options, monkeypatch):
    monkeypatch.setattr(ahead, "rates", lambda *_: {"mixed": 1})
    monkeypatch.setattr(ahead, "RETRY_ROUNDS", 1)
    monkeypatch.setattr(Times, "acceptance", 0.3)  # each way through the call must start alike
    drafter = remote_drafter(kind, *pair(), budget=2, **options)
    found = all_texts(3, assistant_model=drafter, verifier=rule, top_k=3)
    assert min(drafter.stats.hits, drafter.stats.misses, drafter.stats.accepted) > 0
    assert distance(found, chances(3, lambda text: next_probs(pair()[0], text))) < 1e-5


def times_with(hit, hit_after_plain, acceptance, step=0.006):
    hits = {True: Rate(hit, 1), False: Rate(hit_after_plain, 1)}
    return Times(Median((0.04,)), Median((step,)), Median((step,)), Median(), Rate(acceptance, 1), hits)


@pytest.mark.parametrize(
    ("times", "sequences", "best"),
    [
        (times_with(0.9, 0.95, 0.8, step=0.002), 1, "mixed"),
        (times_with(0.9, 0.95, 0.8, step=0.002), 32, "parallel"),  # some row would always make the others wait
        (times_with(0.02, 0.3, 0.3), 1, "parallel"),
        (times_with(0.05, 0.6, 0.6, step=0.012), 1, "ordinary"),
    ],
)
def test_the_kind_of_round_follows_the_times_and_the_batch(times, sequences, best):
    found = ahead.rates(times, 4, sequences)
    assert max(found, key=found.get) == best


def test_minedraft_never_drafts_for_a_sequence_that_is_being_verified_and_keeps_its_halves_level(llama):
    drafter = remote_drafter("minedraft", llama, blurred(llama), mode="parallel")
    rounds = checked(llama, drafter, [12, 5, 9, 7, 3]).rounds
    for number, one in enumerate(rounds[2:], start=2):
        running = {row for later in rounds[number:] for row in later.trees}
        assert len(running) // 2 <= len(one.trees) <= -(-len(running) // 2)
    assert rounds[3].trees.keys().isdisjoint(rounds[2].trees)
    assert drafter.stats.hit_rate == 1


def test_minedraft_in_continuous_batching(llama):
    drafter = remote_drafter("minedraft", llama, blurred(llama), mode="parallel")
    prompts = [random_prompts([3 + seed], seed)["input_ids"][0].tolist() for seed in range(5)]
    found = llama.generate_batch(prompts, assistant_model=drafter, max_new_tokens=16)
    assert [one.generated_tokens for one in found.values()] == [
        greedy(llama, prompt, 16, eos_token_id=2) for prompt in prompts
    ]
    assert drafter.stats.hits > 8


@pytest.mark.parametrize(("split", "whole"), [(0.001, 0.002), (0.002, 0.001)])
def test_minedraft_splits_only_where_that_has_been_faster(llama, split, whole, monkeypatch):
    drafter = remote_drafter("minedraft", llama, tiny_model(seed=4))
    drafter.seconds = {(3, True): Median((split,) * 3), (3, False): Median((whole,) * 3)}
    monkeypatch.setattr(Median, "add", lambda *_: None)
    assert {len(one.trees) for one in checked(llama, drafter, [5] * 4).rounds[2:12]} == {2 if split < whole else 4}


def test_the_drafter_reads_the_start_and_end_of_a_long_prompt(llama):
    worker, tokens = DraftWorker(llama, kernels=False), random_prompts([100])["input_ids"][0].tolist()
    assert compressed(tokens, 32) == tokens[:4] + tokens[-28:]
    (reply,) = worker.draft([Ask(("a", 0), 0, tokens, 3, VOCABULARY, context=32)]).replies
    assert [step.token for step in reply.drafts[()]] == greedy(llama, compressed(tokens, 32), 3)


def test_a_text_goes_on_beyond_the_draft_models_positions(llama):
    drafter = remote_drafter("ssd", llama, tiny_model(max_position_embeddings=40), fan_out=2, budget=3)
    assert all(len(one.trees[0]) > 1 for one in checked(llama, drafter, max_new_tokens=60).rounds[-10:-2])


def test_tenants_with_the_same_numbers_stay_apart(llama):
    worker, texts = DraftWorker(llama, kernels=False), {"a": [5, 6, 7], "b": [8, 9, 10]}
    worker.draft([Ask((name, 0), 0, text, 2, VOCABULARY) for name, text in texts.items()])
    replies = worker.draft([Ask((name, 0), 3, [11], 2, VOCABULARY) for name in "abc"], ended=[("c", 0)]).replies
    assert [[step.token for step in one.drafts[()]] for one in replies[:2]] == [
        greedy(llama, [*one, 11], 2) for one in texts.values()
    ]
    assert replies[2].drafts is None


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("retrieval", {"parallel": "ssd"}, "needs a draft model"),
        (None, {"parallel": "saguaro"}, "`parallel` must be"),
        (None, {"address": "auto"}, "pass `parallel` too"),
        (None, {"parallel": "minedraft", "fan_out": 3}, "`fan_out` does not go with"),
        (None, {"parallel": "ssd", "retrieval": True}, "`retrieval` does not go with"),
        (None, {"parallel": "ssd", "saguaro": 0}, "`saguaro` must be"),
        (None, {"parallel": "ssd", "timeout": -1}, "`timeout` must be"),
        (None, {"parallel": "spectre", "mode": "fast"}, "`mode` must be"),
        (None, {"parallel": "spectre", "address": 6379}, "`address` must be"),
        (None, {"parallel": "ssd", "address": "auto", "device_map": "cuda:1"}, "Ray picks the drafter's GPU"),
    ],
)
def test_bad_options_are_refused_before_ray_starts(llama, source, options, words):
    with pytest.raises(ValueError, match=words):
        load_drafter(llama, source or llama, **options)
