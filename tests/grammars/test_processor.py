"""`GrammarLogitsProcessor` and xgrammar's processor, in plain calls and with drafts."""

import json
import re
import sys

import pydantic
import pytest
import tokenizers
import torch
import transformers

from hf_specgen import GrammarLogitsProcessor, load_drafter

from ..support.networks import network_drafter
from ..support.oracle import DRAFTERS, blurred
from ..support.tiny import random_prompts, shared_model

FIELDS = {"kind_of_pet": {"enum": ["cat", "dog"]}, "its_full_name": {"type": "string", "pattern": "^[a-z]{4}$"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
PATTERN = r"id=\d{3};owner=[a-f]{2,5};end"
OPTIONS = {"max_new_tokens": 70, "eos_token_id": 2, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def tokenizer():
    """With a space and some longer tokens, so that forced text has several spellings. It is narrower than the model."""
    merges = [("p", "e"), ("pe", "t"), ('"', ":"), ("e", "n"), ("en", "d")]
    names = ["<pad>", "<s>", "</s>", "Ġ", *'{}":,_=;', *"0123456789abcdefghijklmnopqrstuvwxyz", *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({name: token for token, name in enumerate(names)}, merges))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def answers(model, tokenizer, processor, prompts=None, **options):
    prompts = prompts or random_prompts()
    output = model.generate(**prompts, logits_processor=[processor], **OPTIONS | options)
    return tokenizer.batch_decode(output.sequences[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)


def check(model, drafter, make, lengths=(12,), verifier=None, **options):
    options = {**random_prompts(lengths), **OPTIONS, **options}
    torch.manual_seed(0)
    plain = model.generate(**options, logits_processor=[make()])
    torch.manual_seed(0)
    output = model.generate(**options, logits_processor=[make()], assistant_model=drafter, verifier=verifier)
    assert torch.equal(output.sequences, plain.sequences)
    return output


def test_plain_answers_follow_each_kind_of_grammar(llama, tokenizer):
    class Pet(pydantic.BaseModel, extra="forbid"):
        tame: bool

    for schema in (SCHEMA, json.dumps(SCHEMA)):
        (text,) = answers(llama, tokenizer, GrammarLogitsProcessor(tokenizer, json_schema=schema))
        assert (json.dumps(json.loads(text)), list(json.loads(text))) == (text, list(FIELDS))
    assert Pet.model_validate_json(*answers(llama, tokenizer, GrammarLogitsProcessor(tokenizer, json_schema=Pet)))
    lark = GrammarLogitsProcessor(tokenizer, lark='start: "a" pair "z"\npair: "{" DIGIT "}"\nDIGIT: /[0-9]/')
    assert re.fullmatch(r"a\{\d\}z", *answers(llama, tokenizer, lark))


def test_one_processor_serves_calls_of_every_kind(llama, tokenizer):
    processor = GrammarLogitsProcessor(tokenizer, regex=PATTERN)
    first = llama.generate(**random_prompts(), logits_processor=[processor], **OPTIONS).sequences
    calls = [
        {"prompts": {"input_ids": torch.cat([first, torch.tensor([[7, 8]])], dim=1)}},  # the next turn of a chat
        {},
        {},
        {"prompts": random_prompts([12, 5, 9]), "do_sample": True},
        {"prompts": random_prompts([12, 5, 9]), "assistant_model": load_drafter(llama, budget=8)},
        {"num_beams": 3, "num_return_sequences": 3},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": blurred(llama)},
    ]
    for options in calls:
        assert all(re.fullmatch(PATTERN, text) for text in answers(llama, tokenizer, processor, **options)), options


@pytest.mark.parametrize("drafts", [False, True])
def test_a_prompt_that_extends_the_last_one_starts_anew(llama, tokenizer, drafts):
    processor = GrammarLogitsProcessor(tokenizer, regex=r"\d{3}")
    options = {"assistant_model": load_drafter(llama, budget=8)} if drafts else {}
    for prompt in ("q1", "q10", "q105"):
        ids = {"input_ids": tokenizer(prompt, return_tensors="pt").input_ids}
        assert re.fullmatch(r"\d{3}", *answers(llama, tokenizer, processor, ids, **options))


def assert_no_draft_is_banned(output, tokenizer):
    """Asks llguidance itself."""
    from llguidance import LLMatcher
    from llguidance.hf import from_tokenizer

    style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    start = LLMatcher(from_tokenizer(tokenizer), LLMatcher.grammar_from_json_schema(SCHEMA, style), log_level=0)
    texts = {}
    for one in output.speculation.rounds:
        for row, tree in one.trees.items():
            for node in range(1, len(tree)):
                path = tree.path_to(node)  # a sampled tree has its shape beforehand, so it may go on after the end
                assert 2 in path[:-1] or start.deep_copy().consume_tokens([*texts[row], *path])
            texts[row] = [*texts.get(row, ()), *one.tokens[row]]


@pytest.mark.parametrize("name", [name for name in DRAFTERS if name not in ("scripted", "useless")])
def test_every_drafter_offers_forced_text_and_nothing_banned(llama, tokenizer, name):
    drafter = DRAFTERS[name](llama, [[]])
    output = check(llama, drafter, lambda: GrammarLogitsProcessor(tokenizer, json_schema=SCHEMA), [12, 5])
    assert output.speculation.in_step is None
    assert output.speculation.tokens_per_row_pass > 0.5 * min(drafter.settings.budget, 8)
    assert_no_draft_is_banned(output, tokenizer)


@pytest.mark.parametrize("name", ["retrieval", "dflash"])
def test_beside_graphs(stand_in, tokenizer, name):
    model = shared_model("llama", num_hidden_layers=2)
    drafter = (
        load_drafter(model, budget=16) if name == "retrieval" else network_drafter(name, model, taps=[1], budget=16)
    )
    output = check(model, drafter, lambda: GrammarLogitsProcessor(tokenizer, json_schema=SCHEMA), do_sample=True)
    assert stand_in.counts["replays"] >= output.speculation.passes - 1 > 0
    assert output.speculation.tokens_per_pass > 4
    assert_no_draft_is_banned(output, tokenizer)


@pytest.mark.parametrize("verifier", ["block", "traversal", "multi-draft-greedy"])
def test_sampled_drafts_come_from_the_legal_tokens(llama, tokenizer, verifier):
    drafter, options = load_drafter(llama, blurred(llama, noise=1), budget=8), {"do_sample": True, "top_k": 1}
    grammar = GrammarLogitsProcessor(tokenizer, json_schema=SCHEMA)
    output = check(llama, drafter, lambda: grammar, verifier=verifier, **options)
    assert output.speculation.tokens_per_pass > 3
    assert_no_draft_is_banned(output, tokenizer)


def test_a_subclass_gets_the_plain_calls(llama, tokenizer):
    logs = []

    class Watched(GrammarLogitsProcessor):
        def __call__(self, input_ids, scores):
            logs[-1].append(input_ids.tolist())
            return super().__call__(input_ids, scores)

    def make():
        logs.append([])
        return Watched(tokenizer, json_schema=SCHEMA)

    assert check(llama, load_drafter(llama, budget=16), make, [12, 5]).speculation.tokens_per_row_pass > 2
    assert logs[0] == logs[1]


@pytest.mark.parametrize("lengths", [[12], [12, 5]])
def test_xgrammars_own_processor(llama, tokenizer, lengths):
    xgrammar = pytest.importorskip("xgrammar")
    vocabulary = xgrammar.TokenizerInfo.from_huggingface(tokenizer, vocab_size=96)
    grammar = xgrammar.GrammarCompiler(vocabulary).compile_json_schema(json.dumps(SCHEMA), any_whitespace=False)
    output = check(llama, load_drafter(llama, budget=16), lambda: xgrammar.contrib.hf.LogitsProcessor(grammar), lengths)
    assert output.speculation.tokens_per_row_pass > 4 / len(lengths)
    text = []
    for one in output.speculation.rounds:
        for node in range(1, len(one.trees.get(0, ()))) if 2 not in text else ():
            matcher = xgrammar.GrammarMatcher(grammar)
            assert all(map(matcher.accept_token, [*text, *one.trees[0].path_to(node)]))
        text += one.tokens.get(0, ())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({}, ValueError, "exactly one of"),
        ({"regex": "a", "lark": "b"}, ValueError, "not 2 of them"),
        ({"regex": "(a"}, ValueError, "`regex` cannot be compiled"),
        ({"regex": 5}, TypeError, "must be a string"),
        ({"lark": "start: missing"}, ValueError, "missing"),
        ({"json_schema": "{"}, ValueError, "not valid JSON"),
        ({"json_schema": [1]}, TypeError, "must be a dict"),
        ({"json_schema": {"type": "pet"}}, ValueError, "`json_schema` cannot be compiled"),
        ({"regex": "a", "eos_token_id": 999}, ValueError, "pass it as `eos_token_id`"),
        ({"regex": "a", "eos_token_id": "</s>"}, ValueError, "needs the id"),
        ({"json_schema": {"enum": {1}}}, ValueError, "not valid JSON"),
        ({"regex": "a", "tokenizer": "gpt2"}, TypeError, "fast tokenizer"),
    ],
)
def test_bad_arguments(tokenizer, options, error, words):
    with pytest.raises(error, match=words):
        GrammarLogitsProcessor(**{"tokenizer": tokenizer, **options})


def test_the_missing_extra_is_named(tokenizer, monkeypatch):
    monkeypatch.delitem(sys.modules, "hf_specgen.grammars.with_llguidance", raising=False)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ImportError, match=r"hf_specgen\[grammar\]"):
        GrammarLogitsProcessor(tokenizer, regex="a")
