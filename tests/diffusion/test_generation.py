import copy
from functools import partial

import peft
import pytest
import torch
import transformers

import hf_specgen
from hf_specgen.core.cost import PassCost
from hf_specgen.diffusion import model as model_module
from hf_specgen.diffusion.policies import POLICIES
from hf_specgen.kernels.cpu.operators import CpuOperators

from ..support.tiny import tiny_model
from .support import MASK, Fixed, masked_model, plainly, prompt, unmask

generate = partial(hf_specgen.generate_diffusion, max_new_tokens=20, mask_token_id=MASK, kernels=False)


@pytest.fixture(scope="module")
def model():
    return masked_model()


class Collector:
    def __init__(self):
        self.parts, self.ends = [], 0

    def put(self, value):
        self.parts.append(value.reshape(len(value), -1))

    def end(self):
        self.ends += 1


@pytest.mark.parametrize("policy", POLICIES)
def test_depth_0_is_the_policy_and_exact_drafts_keep_its_text(model, policy):
    saved = 0
    for seed, block_size in enumerate([32, 7, 8, 1]):
        settings = {"policy": policy, "block_size": block_size}
        text, passes = unmask(plainly(model), prompt(seed), 20, **settings)
        alone, exact = (generate(model, prompt(seed), depth=depth, exact=depth > 0, **settings) for depth in (0, 7))
        assert alone.sequences.tolist() == exact.sequences.tolist() == text.tolist()
        assert (alone.speculation.passes, alone.speculation.tokens, alone.speculation.drafted) == (passes, 20, 0)
        assert alone.speculation.lossless
        assert not exact.speculation.approximate
        saved += passes - exact.speculation.passes
    assert saved > 3


def test_the_default_is_labelled_approximate_and_accepts_more(model):
    loose, exact = (
        [generate(model, prompt(seed), depth=7, threshold=0.7, exact=exact).speculation for seed in range(8)]
        for exact in (False, True)
    )
    assert sum(one.accepted for one in loose) > sum(one.accepted for one in exact) > 0
    assert "approximate=True" in repr(loose[0])
    assert not loose[0].lossless


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("toy", [Fixed(), Fixed(shift=1, model_type="Dream")], ids=["LLaDA", "Dream"])
def test_a_model_that_ignores_its_text_accepts_the_deepest_draft(toy, exact):
    output = generate(toy, prompt(0), max_new_tokens=25, depth=7, exact=exact)
    assert output.sequences[0, 6:].tolist() == list(range(16, 41))
    assert (output.speculation.passes, output.speculation.accepted) == (4, 21)


def test_a_function_is_timed_only_once():
    calls = []

    def function(ids):
        calls.append(1)
        return {"logits": Fixed()(ids)}

    generate(function, prompt(0), mask_token_id=torch.tensor(MASK), token_type_ids=torch.zeros(1, 6))
    calls.clear()
    assert generate(function, prompt(0)).speculation.passes == len(calls)


def test_all_of_robertas_positions_can_be_used_and_no_more():
    model = masked_model("roberta")
    assert generate(model, prompt(0, 510), max_new_tokens=1, depth=0).sequences.shape == (1, 511)
    with pytest.raises(ValueError, match="511 positions"):
        generate(model, prompt(0, 510), max_new_tokens=2)


def test_the_shift_can_be_given():
    assert generate(Fixed(shift=1), prompt(0), shifted_logits=True).sequences[0, 6:].tolist() == list(range(16, 36))


@pytest.mark.parametrize(("kind", "pads"), [("modernbert", True), ("roberta", True), ("convbert", False)])
def test_rows_of_a_batch_get_their_own_text_and_end(kind, pads):
    model, prompts = masked_model(kind), [prompt(0, 3), prompt(1, 9), prompt(2, 6)]
    texts = [unmask(plainly(model), ids, 20, 8)[0][0, -20:].tolist() for ids in prompts]
    end = texts[0][9]
    texts = [text[: text.index(end) + 1] if end in text else text for text in texts]
    ids = torch.nn.utils.rnn.pad_sequence([ids[0] for ids in prompts], True, padding_side="left")
    settings = {"depth": 3, "exact": True, "block_size": 8, "eos_token_id": [end], "pad_token_id": 1}
    output = generate(model, ids, attention_mask=ids != 0, streamer=(streamer := Collector()), **settings)
    assert output.sequences[:, 9:].tolist() == [text + [1] * (max(map(len, texts)) - len(text)) for text in texts]
    assert torch.cat(streamer.parts, dim=1).equal(output.sequences)
    stats = output.speculation
    assert (streamer.ends, stats.tokens, stats.passes < stats.row_passes) == (1, sum(map(len, texts)), pads)


def test_tokens_stream_before_the_answer_ends_and_no_pass_follows_its_end():
    toy, streamer, seen = Fixed(eos_token_id=20), Collector(), []
    toy.register_forward_hook(lambda *_: seen.append(len(streamer.parts)))
    assert generate(toy, prompt(0), depth=0, streamer=streamer).sequences[0, 6:].tolist() == [16, 17, 18, 19, 20]
    assert seen == [1, 2, 3, 4, 5]


def test_a_large_batch_is_split_into_passes(model, monkeypatch):
    ids = torch.cat([prompt(seed) for seed in range(3)])
    whole = generate(model, ids, depth=2)
    monkeypatch.setattr(model_module, "MOST_TOKENS", 60)
    split = generate(model, ids, depth=2)
    assert split.sequences.equal(whole.sequences)
    assert split.speculation.passes > 2 * whole.speculation.passes


def with_stale_prefix(model, shift):
    """Before a block, each layer's input is held at what it was in the block's first pass."""
    kept = {}

    def logits(text, start):
        def hold(layer, arguments):
            first = kept.setdefault((layer, start), arguments[0])
            return torch.cat([first[:, : start - shift], arguments[0][:, start - shift :]], dim=1), *arguments[1:]

        hooks = [one.register_forward_pre_hook(hold) for one in model.modules() if type(one).__name__.endswith("Layer")]
        found = model(text).logits.roll(shift, dims=1)
        for hook in hooks:
            hook.remove()
        return found

    return logits


@pytest.mark.parametrize(("kind", "shift"), [("modernbert", 0), ("modernbert", 1), ("bert", 0)])
def test_the_prefix_cache_holds_each_blocks_first_keys(kind, shift):
    model, ids = masked_model(kind), torch.cat([prompt(0, 12), prompt(1, 12)])
    texts = torch.cat([unmask(with_stale_prefix(model, shift), row[None], 20, 7)[0] for row in ids])
    settings = {"block_size": 7, "shifted_logits": bool(shift), "exact": True}
    for depth in (0, 7):
        output = generate(model, ids, depth=depth, prefix_cache=True, **settings)
        assert output.sequences.tolist() == texts.tolist()
        assert output.speculation.approximate
    assert output.speculation.accepted
    assert not generate(model, ids, depth=0, **settings).sequences.equal(texts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_whose_positions_have_an_offset_gets_no_cache(dtype):
    with pytest.raises(ValueError, match="allows no prefix cache"):
        generate(masked_model("roberta").to(dtype), prompt(0), depth=0, prefix_cache=True)


@pytest.mark.parametrize("kind", ["modernbert", "albert"])
def test_it_runs_on_our_kernels_and_leaves_the_model_as_found(kind, monkeypatch):
    model, widths, stock = masked_model(kind), [], CpuOperators._linear

    def counted(operators, module):
        forward, is_head = stock(operators, module), module is model.get_output_embeddings()
        return lambda states: (is_head and widths.append(states.shape[1]), forward(states))[1]

    monkeypatch.setattr(CpuOperators, "_linear", counted)
    before = [copy.copy(vars(module)) for module in model.modules()]
    output = generate(model, prompt(0), depth=0, policy="one", kernels=True)
    assert widths[-20:] == list(range(20, 0, -1))  # the head runs only for the masks
    assert [set(vars(module)) for module in model.modules()] == list(map(set, before))
    assert output.sequences.equal(unmask(plainly(model), prompt(0), 20, policy="one")[0])


def test_hooks_run_as_they_do_without_us():
    model, calls = masked_model(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    assert generate(model, prompt(0), depth=3).speculation.passes == len(calls)
    model.head.register_forward_hook(lambda _module, _inputs, states: -states)
    assert generate(model, prompt(0), depth=0).sequences.equal(unmask(plainly(model), prompt(0), 20)[0])


def test_the_depth_is_chosen_from_the_cost(model, monkeypatch):
    assert generate(model, prompt(0), exact=True).sequences.equal(generate(model, prompt(0), depth=0).sequences)
    for seconds, drafts in (([1, 1.01], True), ([1, 32], False)):
        cost = PassCost([32, 1024], seconds, 0, 0)
        monkeypatch.setattr(model_module.DiffusionModel, "cost", lambda *_, cost=cost: cost)
        assert bool(generate(model, prompt(0), policy="one").speculation.accepted) == drafts


def test_a_decoder_made_bidirectional_works():
    model = tiny_model()
    model.config.is_causal = False
    for cached, logits in ((False, plainly(model)), (True, with_stale_prefix(model, 0))):
        output = generate(model, prompt(0), max_new_tokens=8, depth=2, exact=True, eos_token_id=[], prefix_cache=cached)
        assert output.sequences.equal(unmask(logits, prompt(0), 8)[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mask_token_id": None}, "pass `mask_token_id`"),
        ({"mask_token_id": 48}, "end at 47"),
        ({"max_new_tokens": 0}, "`max_new_tokens` must be"),
        ({"max_new_tokens": 10**9}, "do not fit"),
        ({"depth": -1}, "`depth` must be"),
        ({"block_size": 2.5}, "`block_size` must be"),
        ({"threshold": 90}, "from 0 to 1"),
        ({"threshold": float("nan")}, "from 0 to 1"),
        ({"policy": "best"}, "use one of threshold"),
        ({"eos_token_id": "</s>"}, "`eos_token_id` must be"),
        ({"pad_token_id": "[PAD]"}, "`pad_token_id` must be"),
        ({"token_type_ids": torch.ones(1, 6)}, "not a pair"),
        ({"input_ids": [[4, 5]]}, "must be a tensor"),
        ({"input_ids": torch.tensor([[4, 48]])}, "own tokenizer"),
        ({"attention_mask": torch.zeros(1, 6)}, "is empty"),
        ({"attention_mask": torch.ones(1, 5)}, "the shape of"),
    ],
)
def test_bad_arguments_are_named_and_end_the_stream(model, arguments, message):
    with pytest.raises(ValueError, match=message):
        generate(model, **{"input_ids": prompt(0), **arguments}, streamer=(streamer := Collector()))
    assert streamer.ends == 1


def test_other_kinds_of_model_are_refused(model, llama):
    gemma = Fixed()
    gemma.config = transformers.AutoConfig.for_model("diffusion_gemma")
    refusals = {
        "is causal": llama,
        "is causal,": peft.get_peft_model(tiny_model(), peft.LoraConfig()),
        "model.eval": masked_model("bert").train(),
        "no masks": gemma,
        "left to right": Fixed(is_encoder_decoder=True),
        "with its output head": model.model,
    }
    for message, other in refusals.items():
        with pytest.raises(ValueError, match=message):
            generate(other, prompt(0))
