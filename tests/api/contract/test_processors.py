import json

import pytest
import torch
from transformers import SynthIDTextWatermarkingConfig, WatermarkingConfig

from ...support.tiny import random_prompts, tiny_model

PROMPT = random_prompts()
OPTIONS = {
    "penalty": {"repetition_penalty": 1.5},
    "prompt-penalty": {"encoder_repetition_penalty": 1.3},
    "n-grams": {"no_repeat_ngram_size": 2},
    "bad-words": {"bad_words_ids": [[token] for token in range(10, 30)] + [[40, 41]]},
    "bias": {"sequence_bias": [[[50], 2.0], [[50, 51], 5.0]]},
    "forced": {"forced_eos_token_id": 9},
    "suppressed": {"suppress_tokens": list(range(30)), "begin_suppress_tokens": list(range(30, 60))},
    "prefix": {"prefix_allowed_tokens_fn": lambda row, ids: list(range(len(ids) % 2, 96, 2))},
    "watermark": {"watermarking_config": WatermarkingConfig(bias=1.0)},
    "synth-id": {"watermarking_config": SynthIDTextWatermarkingConfig(keys=[1, 2], ngram_len=3), "do_sample": True},
    "guidance": {"guidance_scale": 1.2, "negative_prompt_ids": torch.tensor([[5, 6]])},
    "sampling": {"do_sample": True},
    "temperature": {"do_sample": True, "temperature": 0.5},
    "top-k": {"do_sample": True, "top_k": 3},
    "top-p": {"do_sample": True, "top_p": 0.6},
    "min-p": {"do_sample": True, "min_p": 0.3},
    "typical": {"do_sample": True, "typical_p": 0.7},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_give_the_same_tokens_and_scores(oracle, llama, name):
    oracle.check(llama, PROMPT, **OPTIONS[name], max_new_tokens=40, output_scores=True, output_logits=True)


@pytest.mark.every_drafter
def test_sampling_defaults_come_from_the_model(oracle):
    model = tiny_model()
    greedy = model.generate(**PROMPT, max_new_tokens=24)
    model.generation_config.update(do_sample=True, temperature=0.7, top_k=4)
    assert not torch.equal(oracle.check(model, PROMPT).sequences, greedy)


@pytest.mark.parametrize("lengths", [[12], [12, 5]])
def test_a_stateful_processor_gets_the_same_calls(oracle, llama, lengths):
    logs = []

    def arguments():
        log = []
        logs.append(log)

        def processor(ids, scores):
            log.append(ids.tolist())
            scores[:, len(log) % 96] = -torch.inf
            return scores

        return {**random_prompts(lengths), "logits_processor": [processor]}

    oracle.check(llama, arguments, output_logits=True)
    assert logs[-1] == logs[0]


def test_a_grammar_from_llguidance(oracle, llama, tokenizer):
    from llguidance import LLMatcher
    from llguidance.hf import from_tokenizer
    from llguidance.torch import allocate_token_bitmask, fill_next_token_bitmask

    fields = {"pet": {"enum": ["cat", "dog"]}, "name": {"type": "string", "pattern": "^[a-z]{20}$"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    grammar = LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": False})
    vocabulary = from_tokenizer(tokenizer)

    def arguments():
        matcher, bits = LLMatcher(vocabulary, grammar), allocate_token_bitmask(1, 96)

        def constrain(ids, scores):
            assert ids.shape[1] == 12 or matcher.consume_token(ids[0, -1].item())
            fill_next_token_bitmask(matcher, bits)
            allowed = (bits[:, :, None] >> torch.arange(32)).flatten(1) & 1
            return scores.masked_fill(allowed == 0, -torch.inf)

        return {**PROMPT, "logits_processor": [constrain]}

    output = oracle.check(llama, arguments, eos_token_id=2, max_new_tokens=80)
    assert json.loads(tokenizer.decode(output.sequences[0, 12:], skip_special_tokens=True)).keys() == fields.keys()
