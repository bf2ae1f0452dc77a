import pytest
import torch

pytest.importorskip("triton")

from hf_specgen import load_drafter
from hf_specgen.kernels.samples import Heads
from hf_specgen.kernels.triton import attention, checks, operators
from hf_specgen.runner import model_runner
from hf_specgen.utils import cuda_graphs

from ...support.oracle import Oracle
from ...support.tiny import random_prompts, tiny_model

SMALL = {"num_hidden_layers": 2, "head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def launches(monkeypatch, device):
    """Puts the kernel into models on any device, unchecked, and notes the sequences of each launch."""
    seen, launch = [], attention.attention
    monkeypatch.setattr(model_runner, "operators_for", lambda *_: operators.TritonOperators(replayed=False))
    monkeypatch.setattr(checks, "attention_passes", lambda *_: True)
    monkeypatch.setattr(checks, "_check_time", lambda *_: None)
    monkeypatch.setattr(cuda_graphs, "graph_api", lambda _: None)  # a replay would launch it unseen
    monkeypatch.setattr(attention, "attention", lambda *given: seen.append(given[3].spans) or launch(*given))
    return seen


def prompts_on(device, lengths):
    return {name: value.to(device) for name, value in random_prompts(lengths).items()}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("gemma2", {"attn_logit_softcapping": 1.0, "layer_types": ["sliding_attention", "full_attention"]}),
    ],
)
@pytest.mark.slow
def test_a_whole_generate_on_unequal_rows(launches, device, kind, changes):
    model = tiny_model(kind, **SMALL, **changes).to(device)
    model.set_attn_implementation("eager" if kind == "gemma2" else "sdpa")
    Oracle("scripted").check(model, prompts_on(device, [14, 5]), max_new_tokens=12, output_logits=kind == "gemma2")
    assert any(len(spans) == 2 and 2 < spans[0].queries != spans[1].queries for spans in launches)


def test_a_whole_generate_in_float16(launches, device):
    model = tiny_model(**SMALL).to(device, torch.float16)
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    drafter = load_drafter(model, budget=5)
    launches.clear()
    output = model.generate(**prompts_on(device, [9]), **options, assistant_model=drafter)
    assert len(launches) == 2 * output.speculation.passes
    expected = model(output.sequences[:, :-1]).logits[0, 8:].float()
    torch.testing.assert_close(torch.cat(output.logits), expected, atol=0.05, rtol=0)


@pytest.mark.slow
def test_anything_else_goes_to_sdpa(launches, device):
    Oracle("scripted").check(tiny_model().to(device), prompts_on(device, [9]), max_new_tokens=8)  # heads of 16
    assert not launches
    model, holed = tiny_model(**SMALL).to(device), prompts_on(device, [9])
    load_drafter(model, budget=2)
    launches.clear()
    holed["attention_mask"][0, 4] = 0
    Oracle("scripted").check(model, holed, max_new_tokens=8)
    assert not launches


@pytest.mark.parametrize(
    ("fault", "seconds", "warning"),
    [
        (lambda result: result, 0.5, None),
        (lambda result: result, 2.0, "takes 2.00 times as long"),
        (lambda result: result + 0.01, 0.5, "results differ"),
        (lambda result: result * torch.nan, 0.5, "results differ"),
        (lambda result: 1 / 0, 0.5, "failed (division by zero)"),
    ],
)
def test_the_check_on_first_use(device, monkeypatch, caplog, fault, seconds, warning):
    launch, state = attention.attention, torch.get_rng_state()
    monkeypatch.setattr(attention, "attention", lambda *arguments: fault(launch(*arguments)))
    monkeypatch.setattr(checks, "time_in_turns", lambda *_, **__: {"ours": seconds, "stock": 1.0})
    checks.attention_passes.cache_clear()
    for _ in range(2):
        assert checks.attention_passes(Heads(device, torch.float32, 1, 1, 64), True) == (warning is None)
    checks.attention_passes.cache_clear()
    assert [warning in message for message in caplog.messages] == ([] if warning is None else [True])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.gpu
def test_it_is_chosen_on_cuda_and_passes_its_check(device, monkeypatch):
    monkeypatch.setattr(checks, "time_in_turns", lambda *_, **__: {"ours": 0.5, "stock": 1.0})
    checks.attention_passes.cache_clear()
    Oracle("retrieval").check(tiny_model(**SMALL).to(device), prompts_on(device, [14, 5]))
    assert checks.attention_passes.cache_info().currsize == 1
    assert all(checks.attention_passes(Heads(device, dtype, 32, 8, 128), True) for dtype in attention.DTYPES)
