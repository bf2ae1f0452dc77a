import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache

import hf_specgen
from hf_specgen.drafters.base import DraftState

from ...support.networks import network_drafter
from ...support.oracle import DRAFTERS
from ...support.releases import CACHE, speculating
from ...support.tiny import random_prompts, tiny_model

PROMPT = random_prompts()


def snapshot(model):
    modules = [
        (module, dict(vars(module)), dict(module._modules), dict(module._forward_hooks)) for module in model.modules()
    ]
    return [
        (id(m), {k: id(v) for k, v in state.items()}, children, hooks) for m, state, children, hooks in modules
    ], model.config.to_dict()


class Fuse:
    """Raises on its third use after `uses` is set to 0, wherever it is plugged in."""

    def __init__(self, error):
        self.error, self.uses = error, 3

    def put(self, *_):
        self.uses += 1
        if self.uses == 3:
            raise self.error

    def __call__(self, ids, scores):
        self.put()
        return scores


@pytest.mark.parametrize(
    ("place", "error"),
    [("processor", ValueError), ("streamer", KeyboardInterrupt), ("drafter", KeyError), ("layer", KeyboardInterrupt)],
)
@pytest.mark.parametrize("model_type", speculating("llama", "lfm2"))
def test_a_fault_leaves_model_drafter_and_cache_usable(oracle, model_type, place, error):
    model = tiny_model(model_type)
    expected = model.generate(**PROMPT, max_new_tokens=30)
    drafter = oracle.drafter_for(model, [expected[0, 12:].tolist()])
    fuse, cache = Fuse(error), DynamicCache(config=model.config)
    if place == "layer":
        model.model.layers[2].register_forward_hook(fuse.put)
    model.generate(**PROMPT, max_new_tokens=2, assistant_model=drafter)
    before, fuse.uses = snapshot(model), 0

    with pytest.MonkeyPatch.context() as patch:
        if place == "drafter":
            observe = DraftState.observe
            patch.setattr(DraftState, "observe", lambda state, outcome: fuse.put() or observe(state, outcome))
        extra = {"processor": {"logits_processor": [fuse]}, "streamer": {"streamer": fuse}}.get(place, {})
        with pytest.raises(error):
            model.generate(**PROMPT, max_new_tokens=30, assistant_model=drafter, **{CACHE: cache}, **extra)

    assert snapshot(model) == before
    assert torch.equal(model.generate(**PROMPT, max_new_tokens=30, assistant_model=drafter), expected)
    if place != "layer" or model_type == "llama":  # a pass that breaks off spoils a stock cache, as in plain decoding
        assert torch.equal(model.generate(expected[:, :-3], **{CACHE: cache}, max_new_tokens=3), expected)


@pytest.mark.usefixtures("steady_machine")
@pytest.mark.parametrize("source", ["retrieval", "model", "dels", "eagle3"])
@pytest.mark.parametrize("budget", [None, 6])
def test_threads_share_a_model_and_a_drafter(source, budget):
    model = tiny_model()
    if source in ("dels", "eagle3"):
        drafter = network_drafter(source, model, retrieval=True, budget=budget)
    else:
        drafter = hf_specgen.load_drafter(model, model if source == "model" else source, budget=budget)
    prompts = [random_prompts([5 + seed], seed) for seed in range(4)] * 3
    expected = [model.generate(**prompt, max_new_tokens=20).tolist() for prompt in prompts]

    def run(index):
        helper = {"assistant_model": drafter} if index % 3 else {}
        return model.generate(**prompts[index], max_new_tokens=20, **helper).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(12))) == expected
    assert drafter.stats.tokens == 8 * 20
    assert drafter.stats.accepted > 0


@pytest.mark.parametrize("source", ["retrieval", "echo", "dels"])
def test_a_drafter_is_copied_while_another_thread_generates_with_it(source):
    model, interval = tiny_model(num_hidden_layers=2), sys.getswitchinterval()
    if source == "dels":
        drafter = network_drafter(source, model, taps=[1], retrieval=True, budget=16)
    else:
        drafter = hf_specgen.load_drafter(model, source, budget=16)

    def run(seed):
        model.generate(**random_prompts([100], seed), max_new_tokens=6, assistant_model=drafter)

    run(0)
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(1) as pool:
            calls, copies = [pool.submit(run, seed) for seed in range(1, 6)], []
            while not calls[-1].done():
                copies = [copy.deepcopy(drafter), pickle.loads(pickle.dumps(drafter))]
    finally:
        sys.setswitchinterval(interval)
    for one in copies:
        output = model.generate(**PROMPT, max_new_tokens=9, assistant_model=one)
        assert torch.equal(output, model.generate(**PROMPT, max_new_tokens=9))
    assert [call.result() for call in calls] == [None] * 5
    assert copies


def test_a_drafter_for_another_model_is_refused(oracle, llama):
    with pytest.raises(ValueError, match=r"made for a llama model.*not for a gpt2 model"):
        tiny_model("gpt2").generate(**PROMPT, max_new_tokens=3, assistant_model=DRAFTERS[oracle.name](llama, [[]]))
