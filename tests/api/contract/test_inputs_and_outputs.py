import pytest
import torch

import hf_specgen

from ...support.releases import is_before
from ...support.tiny import random_prompts, tiny_model

PROMPT = random_prompts()
IDS = PROMPT["input_ids"]
INPUTS = {
    "one-token": {"input_ids": IDS[:, :1]},
    "no-mask": {"input_ids": IDS},
    "masked-start": {"input_ids": IDS, "attention_mask": (torch.arange(12) > 3).long()[None]},
    "positions": {**PROMPT, "position_ids": torch.arange(12)[None] * 2 + 5},
    "chunked": {**PROMPT, "prefill_chunk_size": 5},
    "special-tokens": {"input_ids": torch.tensor([[5, 0, 2, 7, 0, 2, 9]]), "eos_token_id": 2},
}


@pytest.mark.parametrize("name", INPUTS)
def test_inputs(oracle, llama, name):
    oracle.check(llama, INPUTS[name], max_new_tokens=48, output_logits=True)


@pytest.mark.parametrize("ids", [{}, {"input_ids": IDS}])
@pytest.mark.every_drafter
def test_embeddings(oracle, llama, ids):
    oracle.check(llama, {**ids, "inputs_embeds": llama.get_input_embeddings()(IDS).detach()}, max_new_tokens=48)


@pytest.mark.every_drafter
def test_placeholder_ids_are_never_drafted(oracle, llama):
    ids = torch.tensor([[5, -200, -200, -200, 500, 500, 500, 7, -200, 7, 500, 7]])
    oracle.check(llama, {"input_ids": ids, "inputs_embeds": llama.get_input_embeddings()(IDS).detach()}, accepts=False)


@pytest.mark.parametrize("selection", [True, [1, -1]])
def test_hidden_states(oracle, selection):
    fallback = "needs Transformers 5.23" if selection is not True and is_before("5.23") else None
    output = oracle.check(tiny_model(), PROMPT, output_hidden_states=selection, fallback=fallback)
    assert len(output.hidden_states) == 24


def test_attentions(oracle):
    model = tiny_model()
    model.set_attn_implementation("eager")
    assert len(oracle.check(model, PROMPT, output_attentions=True, fallback="attention weights").attentions) == 24


class Recorder(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("lengths", [[12], [12, 4]])
def test_a_streamer_sees_just_the_emitted_tokens_and_one_end(oracle, llama, lengths):
    streams = []

    def arguments():
        streams.append(Recorder())
        return {**random_prompts(lengths), "streamer": streams[-1]}

    oracle.check(llama, arguments)
    assert streams[-1] == streams[0]
    assert len(streams[-1]) == 26


def test_a_streamer_still_works_when_the_call_runs_plain(llama):
    plain, ours = Recorder(), Recorder()
    llama.generate(**PROMPT, max_new_tokens=5, streamer=plain)
    with pytest.warns(hf_specgen.FallbackWarning):
        llama.generate(
            **PROMPT,
            max_new_tokens=5,
            streamer=ours,
            use_cache=False,
            assistant_model=hf_specgen.load_drafter(llama, budget=4),
        )
    assert ours == plain


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search cannot use drafts: pass `num_beams=1`"),
        ({"num_beams": 2, "do_sample": True}, "beam sample"),
        ({"use_cache": False}, "no cache to verify drafts against: pass `use_cache=True`"),
        ({"prompt_lookup_num_tokens": 3}, "own assisted generation runs instead: leave out `prompt_lookup_num_tokens`"),
    ],
)
def test_other_modes_run_plain_with_the_reason(oracle, llama, options, reason):
    stats = oracle.check(llama, PROMPT, **options, fallback=reason).speculation
    assert (stats.tokens, stats.drafted) == (24, 0)


@pytest.mark.every_drafter
def test_num_assistant_tokens_caps_the_depth(oracle, llama):
    rounds = oracle.check(llama, PROMPT, num_assistant_tokens=2).speculation.rounds
    assert max(max(one.trees[0].depths) for one in rounds) == 2
