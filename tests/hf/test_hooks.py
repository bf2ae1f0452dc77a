from functools import partial
from time import perf_counter

import pytest
import torch

from hf_specgen import FallbackWarning, load_drafter
from hf_specgen.hf.hooks import only_counts

from ..support.oracle import Oracle
from ..support.tiny import random_prompts, tiny_model

PROMPT = random_prompts()


def in_place(_module, _args, states):
    states[:, -1] += 1


def on_new_tokens_only(_module, _args, states):
    return states + 1 if states.shape[1] == 1 else None


def on_logits(_module, _args, outputs):
    outputs.logits[:, -1, :40] += 2


@pytest.mark.parametrize(
    ("name", "hook"), [("model.layers.1", in_place), ("model.layers.1", on_new_tokens_only), ("", on_logits)]
)
@pytest.mark.parametrize("lengths", [[12], [12, 5]])
def test_a_hook_that_steers_runs_plain(name, hook, lengths):
    model = tiny_model()
    load_drafter(model, budget=8)
    model.get_submodule(name).register_forward_hook(hook)
    Oracle("scripted").check(model, random_prompts(lengths), fallback=f"forward hook `{hook.__name__}`")


@pytest.mark.parametrize(("name", "steer"), [("model.layers.1", in_place), ("", on_logits)])
@pytest.mark.parametrize("lengths", [[12], [12, 5]])
def test_a_hook_that_steers_from_its_sixth_call_fires_as_in_plain_decoding(name, steer, lengths):
    model, options, calls = tiny_model(), {**random_prompts(lengths), "max_new_tokens": 20}, []
    model.get_submodule(name).register_forward_hook(
        lambda *own: calls.append(1) or (len(calls) > 5 and steer(*own)) or None
    )
    drafter = load_drafter(model, model)
    assert not calls
    with pytest.warns(FallbackWarning):
        output = model.generate(**options, assistant_model=drafter)
    assert len(calls) == 20
    calls.clear()
    assert torch.equal(output, model.generate(**options))


def test_a_hook_that_records_values_gets_those_of_plain_decoding():
    model, seen = tiny_model(), []
    model.model.layers[1].register_forward_hook(lambda _module, _args, states: seen.append(states))
    Oracle("scripted").check(model, PROMPT, fallback="`model.layers.1` could read")
    torch.testing.assert_close(seen[24:], seen[:24])


def test_a_global_hook_runs_plain():
    model = tiny_model()
    load_drafter(model, budget=8)

    def everywhere(module, args, states):
        if isinstance(module, type(model.model.layers[0])):
            in_place(module, args, states)

    with torch.nn.modules.module.register_module_forward_hook(everywhere):
        Oracle("scripted").check(model, PROMPT, fallback="global forward hook `everywhere`")
    Oracle("scripted").check(model, PROMPT)


@pytest.mark.parametrize("name", ["", "lm_head", "model.rotary_emb", "model.layers.0"])
def test_a_hook_that_counts_sees_only_real_passes(name):
    model, seen = tiny_model(), []
    model.get_submodule(name).register_forward_hook(lambda *_: seen.append(1))
    drafter = load_drafter(model, budget=8)
    for _ in range(2):
        model.generate(**PROMPT, max_new_tokens=20, assistant_model=drafter)
    assert len(seen) == drafter.stats.passes
    assert drafter.stats.accepted > 10


class Counter:
    def __init__(self, more=None):
        self.passes, self.more = 0, more

    def __call__(self, *_):
        self.passes += 1

    def through_a_method(self, *arguments):
        self.steer(*arguments)

    def steer(self, _module, _args, states):
        states.add_(1)


def test_hooks_that_only_count():
    passes, log = 0, []

    def handing_back(_module, _args, output):
        nonlocal passes
        passes += 1
        return output

    hooks = [
        handing_back,
        Counter(),
        lambda *_: log.append(perf_counter()),
        lambda _module, _args, output: log.append(tuple(output.logits.shape)),
        lambda _module, args, options: log.append((args[0].size(1), options["input_ids"].numel())),
    ]
    assert all(map(only_counts, hooks))


def test_hooks_that_could_do_more():
    weight, log = torch.zeros(3), []
    saved = {"states": weight}

    def through_another_name(_module, _args, output):
        other = output
        other[0] = 0

    def rebinding(_module, _args, output):
        output = None
        return output or saved["states"]

    def importing(*_):
        import torch

        torch.manual_seed(0)

    hooks = [
        through_another_name,
        rebinding,
        importing,
        Counter(weight),
        Counter().through_a_method,
        Counter().steer,
        partial(in_place),
        lambda *_: weight.add_(1) is None or None,
        lambda *given: given[-1].add_(1),
        lambda _module, args, _output: args,
        lambda module, *_: setattr(module, "scaling", len(log)),
        lambda _module, _args, output: [output.add_(1) for _ in log] and None,
        lambda _module, _args, output: output.add_(1).shape and None,
        lambda _module, _args, _output, vector=weight: vector,
        lambda *_: locals()["_"][2].zero_(),
    ]
    assert [index for index, hook in enumerate(hooks) if only_counts(hook)] == []
