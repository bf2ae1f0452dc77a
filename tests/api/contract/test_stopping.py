import time

import pytest
import torch
from transformers import StoppingCriteriaList

from ...support.oracle import DRAFTERS
from ...support.tiny import random_prompts, tiny_model

PROMPT = random_prompts()


@pytest.fixture(scope="module")
def text(llama):
    return llama.generate(**PROMPT, max_new_tokens=24)[0, 12:].tolist()


def test_the_tiny_model_varies_its_text(text):
    assert len(set(text)) > 12


@pytest.mark.parametrize("places", [[9], [10], [11], [15, 12]])
def test_an_end_token_inside_an_accepted_run(oracle, llama, text, places):
    output = oracle.check(llama, PROMPT, eos_token_id=[text[place] for place in places])
    assert output.speculation.tokens <= min(places) + 1


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
def test_max_new_tokens(oracle, llama, count):
    stats = oracle.check(llama, PROMPT, max_new_tokens=count, accepts=False).speculation
    assert stats.tokens == count == stats.passes + stats.accepted


def test_max_length(oracle, llama):
    assert oracle.check(llama, PROMPT, max_new_tokens=None, max_length=31).sequences.shape[1] == 31


def test_min_new_tokens(oracle, llama, text):
    assert oracle.check(llama, PROMPT, eos_token_id=text[2], min_new_tokens=15).speculation.tokens >= 15


def test_max_time_stops_inside_an_accepted_run(oracle, llama, text, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "time", lambda: now[0])

    def a_second_per_token(ids, scores):
        now[0] = ids.shape[1] - 11.0
        return scores

    def arguments():
        now[0] = 0.0
        return {**PROMPT, "logits_processor": [a_second_per_token]}

    assert oracle.check(llama, arguments, max_time=10.5).speculation.tokens == 11


@pytest.mark.every_drafter
def test_stop_strings(oracle, llama, text, tokenizer):
    output = oracle.check(llama, PROMPT, stop_strings=[tokenizer.decode(text[12:14])], tokenizer=tokenizer)
    assert output.speculation.tokens == 14


def test_stop_strings_without_a_tokenizer_get_the_stock_error(oracle, llama, text):
    with pytest.raises(ValueError, match="could not locate a tokenizer"):
        llama.generate(**PROMPT, stop_strings="x", assistant_model=DRAFTERS[oracle.name](llama, [text]))


def test_a_custom_criterion_sees_every_length_once(oracle, llama):
    logs = []

    def arguments():
        log = []
        logs.append(log)

        def criterion(ids, scores):
            log.append((ids.tolist(), len(scores)))
            return torch.tensor([len(log) == 14])

        return {**PROMPT, "stopping_criteria": StoppingCriteriaList([criterion])}

    oracle.check(llama, arguments, output_scores=True)
    assert logs[-1] == logs[0]
    assert len(logs[-1]) == 14


@pytest.mark.parametrize("model_type", ["gpt2", "gptj", "opt"])
def test_the_last_position_of_a_model(oracle, model_type):
    limit = {"max_position_embeddings" if model_type == "opt" else "n_positions": 32}
    model = tiny_model(model_type, **limit)
    assert oracle.check(model, PROMPT, max_new_tokens=21).sequences.shape[1] == 33

    def at_the_limit(ids, scores):
        return torch.tensor([ids.shape[1] == 33])

    oracle.check(model, PROMPT, max_new_tokens=100, stopping_criteria=StoppingCriteriaList([at_the_limit]))
