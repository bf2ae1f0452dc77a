import pytest
import torch

from hf_specgen import FallbackWarning, load_drafter
from hf_specgen.api.predictions import MOST_TOKENS
from hf_specgen.core.history import History

from ..support.forced import SIZE, random_text, wide_model, writing
from ..support.networks import network_drafter
from ..support.oracle import DRAFTERS, blurred
from ..support.repeater import Repeater
from ..support.tiny import random_prompts, shared_model

ANSWER, OTHER = random_text(96), random_text(96, seed=1)
PARTS = [ANSWER[start : start + 30] for start in range(0, 96, 30)]


def spoiled(change):
    return [token for index, part in enumerate(PARTS) for token in (change(part, index) if index < 3 else part)]


@pytest.mark.parametrize(
    ("prediction", "passes", "accepted", "rejected"),
    [
        pytest.param(ANSWER, 4, 96, 0, id="exact"),
        pytest.param(ANSWER + OTHER, 4, 96, 96, id="longer"),
        pytest.param(spoiled(lambda part, index: [*part[:29], OTHER[index]]), 6, 93, 3, id="replaced"),
        pytest.param(spoiled(lambda part, index: part + OTHER[index::20]), 6, 96, 15, id="deleted"),
        pytest.param(spoiled(lambda part, _: part[:29]), 8, 93, 0, id="inserted"),
        pytest.param(ANSWER[48:] + ANSWER[:48], 10, 96, 0, id="moved"),
        pytest.param(ANSWER[10:], 14, 86, 0, id="after a preamble"),
    ],
)
def test_it_realigns_and_is_counted(prediction, passes, accepted, rejected):
    drafter = load_drafter(wide_model(), budget=32)
    stats = writing(ANSWER, drafter, prediction=prediction)
    assert stats.passes <= passes
    for own in (stats, drafter.stats):
        assert (own.accepted_prediction_tokens, own.rejected_prediction_tokens) == (accepted, rejected)


def test_tokens_that_the_answer_repeats_count_once():
    stats = writing([4, 5, 6, 7] * 9, load_drafter(wide_model(), budget=32), prediction=list(range(4, 30)))
    assert (stats.accepted_prediction_tokens, stats.rejected_prediction_tokens) == (4, 22)


def test_a_wrong_one_changes_no_tree_and_does_not_spoil_the_next():
    first, second = (load_drafter(wide_model(), budget=32) for _ in range(2))
    stats = writing(ANSWER, first, prediction=OTHER)
    assert (stats.rounds, stats.rejected_prediction_tokens) == (writing(ANSWER, second).rounds, 96)
    assert writing(OTHER, first, prediction=OTHER).passes == 4


def generated(model, drafter, prompts, predict=lambda rows: rows, **options):
    options = {**prompts, "max_new_tokens": 40, **options}
    torch.manual_seed(0)
    plain = model.generate(**options)
    answers = plain[:, 1 if model.config.is_encoder_decoder else prompts["input_ids"].shape[1] :]
    torch.manual_seed(0)
    output = model.generate(
        **options, assistant_model=drafter, prediction=predict(answers.tolist()), return_dict_in_generate=True
    )
    assert torch.equal(output.sequences, plain)
    return output.speculation


@pytest.mark.parametrize("name", [name for name in DRAFTERS if name not in ("scripted", "useless")])
def test_every_drafter_takes_one_for_each_row(llama, name):
    drafter = DRAFTERS[name](llama, [[]])
    stats = generated(llama, drafter, random_prompts([12, 5]))
    assert stats.passes == 1 + -(-39 // drafter.settings.budget)


@pytest.mark.parametrize("name", ["retrieval", "model", "dflash", "eagle3"])
def test_beside_graphs(stand_in, name):
    model = shared_model("llama", num_hidden_layers=2)
    source = blurred(model) if name == "model" else name
    drafter = (
        network_drafter(name, model, taps=[1], budget=8)
        if name in ("dflash", "eagle3")
        else load_drafter(model, source, budget=8)
    )
    stats = generated(model, drafter, random_prompts(), lambda rows: rows[0][:30], do_sample=True, top_k=10)
    assert [len(one.tokens[0]) for one in stats.rounds[:4]] == [1, 8, 8, 8]
    assert stand_in.counts["replays"] >= stats.passes - 1
    assert not drafter.runner_for(model).refusals.reasons


@pytest.mark.parametrize("verifier", ["block", "multi-draft", "traversal"])
def test_with_a_verifier_that_samples_its_drafts(llama, verifier):
    drafter = load_drafter(llama, blurred(llama, noise=1), budget=16)
    plain = llama.generate(**random_prompts(), max_new_tokens=33)
    options = {"do_sample": True, "top_k": 1, "verifier": verifier, "prediction": plain[:, 12:]}
    output = llama.generate(**random_prompts(), max_new_tokens=33, assistant_model=drafter, **options)
    assert (torch.equal(output, plain), drafter.stats.passes) == (True, 3)


def test_a_row_may_have_none_and_a_prompts_copies_share_theirs(llama):
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    stats = generated(
        llama, Repeater(llama, budget=40), random_prompts([12, 5]), lambda rows: [None, rows[2]], **options
    )
    assert [len(stats.rounds[1].tokens[row]) > 30 for row in range(4)] == [False, False, True, True]


def test_an_encoder_decoder_model():
    from transformers import AutoModelForSeq2SeqLM

    model = shared_model("t5", auto=AutoModelForSeq2SeqLM)
    assert generated(model, load_drafter(model, budget=40), random_prompts(), lambda rows: rows[0]).passes == 2


def test_a_string_or_a_tokenizers_output(llama, tokenizer):
    options, drafter = {"tokenizer": tokenizer, "suppress_tokens": [0, 1, 2]}, Repeater(llama, budget=40)
    forms = [tokenizer.batch_decode, lambda rows: tokenizer([tokenizer.decode(rows[0]), "x" * 50], padding=True)]
    for predict, lengths in zip(forms, ([12], [12, 12]), strict=True):
        assert len(generated(llama, drafter, random_prompts(lengths), predict, **options).rounds[1].tokens[0]) == 39


@pytest.mark.usefixtures("steady_machine")
def test_it_is_used_although_the_drafter_has_been_stopped_for_losing_time():
    drafter = load_drafter(wide_model())
    drafter._history = History(credit=-100.0)
    assert writing(ANSWER, drafter, prediction=ANSWER).passes < 8


@pytest.mark.parametrize("empty", [None, "", [], [None]])
def test_an_empty_one_is_none(tokenizer, empty):
    stats = writing(ANSWER[:3], load_drafter(wide_model(), budget=4), prediction=empty, tokenizer=tokenizer)
    assert stats.rejected_prediction_tokens == 0


@pytest.mark.parametrize(
    ("prediction", "error", "words"),
    [
        ([4] * (MOST_TOKENS + 1), ValueError, "At most 131,072 tokens"),
        ("x" * 3_000_000, ValueError, "not 3,000,000 characters"),
        ("text", ValueError, "pass `tokenizer`"),
        ([4, SIZE], ValueError, f"has the token {SIZE}"),
        ([-100], ValueError, "has the token -100"),
        ([[4], [5]], ValueError, "2 entries for 1 prompts"),
        ({"type": "content"}, TypeError, "not a dict"),
        (torch.ones(3), TypeError, "token ids"),
        (5, TypeError, "not 5"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_one_is_refused(prediction, error, words):
    with pytest.raises(error, match=words):
        writing(ANSWER, load_drafter(wide_model(), budget=4), prediction=prediction)


def test_a_call_that_runs_plain_ignores_it(llama):
    with pytest.warns(FallbackWarning):
        generated(llama, load_drafter(llama, budget=4), random_prompts(), num_beams=2, max_new_tokens=4)
