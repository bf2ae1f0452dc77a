"""Compares every causal language model in Transformers with plain `generate`, and writes docs/models.md.

Run `python -m tests.sweep`, or name some model types to see only their results.
"""

import contextlib
import copy
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hf_specgen
from hf_specgen.runner import ModelRunner
from hf_specgen.runner.flat_batch import FlatBatch
from hf_specgen.runner.hybrid import HybridBatch
from hf_specgen.utils.files import write_atomically

from .support.scripted import ScriptedDrafter
from .support.state import differences, state_of
from .support.tiny import random_prompts, tiny_model

MODEL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PAGE = Path(__file__).parents[1] / "docs" / "models.md"
NEW_TOKENS = 24


class Result(NamedTuple):
    mode: str  # flat, trees, chains, plain, differs or unbuilt
    detail: str = ""


def check(model_type):
    options = {"max_new_tokens": NEW_TOKENS, "return_dict_in_generate": True, "use_cache": True}
    alone, long, batch = random_prompts([5]), random_prompts([40]), random_prompts([13, 7, 10])
    try:
        model = tiny_model(model_type)
        reference = copy.deepcopy(model)  # only it runs plain, so that it shows what a call stores on a model
        expected = reference.generate(**alone, **options, output_logits=True), state_of(reference)
        assert torch.cat(expected[0].logits).nan_to_num(neginf=0, nan=torch.nan).isfinite().all()
    except Exception as error:
        return Result("unbuilt", f"{type(error).__name__}: {error}"[:150])

    def speculate(inputs, plain, state, drafter=None, **more):
        drafter = drafter or ScriptedDrafter(model, plain.sequences[:, -NEW_TOKENS:].tolist())
        with warnings.catch_warnings(action="ignore", category=hf_specgen.FallbackWarning):
            output = model.generate(**inputs, **options, **more, assistant_model=drafter)
        assert torch.equal(output.sequences, plain.sequences), "other tokens"
        if more:  # a model can keep its tokens and still be subtly wrong
            torch.testing.assert_close(output.logits, plain.logits, atol=2e-3, rtol=2e-3)
        assert not (changed := differences(state_of(model), state)), f"not as after the plain call: {changed}"
        return output.speculation

    try:
        long_expected = reference.generate(**long, **options, output_logits=True), state_of(reference)
    except Exception:  # it has too few positions
        long_expected = None
    try:
        batched = reference.generate(**batch, **options, output_logits=True), state_of(reference)
    except Exception:  # the model takes no padded batch
        batched = None
    try:
        before, drafter = state_of(model), hf_specgen.load_drafter(model, budget=8)
        assert not (changed := differences(state_of(model), before)), f"changed by load_drafter: {changed}"
        found = speculate(alone, *expected, output_logits=True)
        speculate(alone, *expected, drafter)
        if long_expected is not None:
            speculate(long, *long_expected, output_logits=True)
        if batched is not None:
            speculate(batch, *batched)
            speculate(batch, *batched, output_logits=True)
        assert found.fallback or found.accepted > NEW_TOKENS // 4, "drafts were not accepted"
    except Exception as error:
        return Result("differs", f"{type(error).__name__}: {error}"[:300])
    if found.fallback:
        return Result("plain", found.fallback.partition(": ")[0].replace(type(model).__name__, "it"))
    trees = any(len(set(one.trees[0].parents)) < len(one.trees[0]) for one in found.rounds)
    is_flat = any(map(ModelRunner.of(model).supports, (FlatBatch, HybridBatch)))
    return Result("flat" if is_flat else "trees" if trees else "chains")


def page(results):
    groups = defaultdict(list)
    for model_type, result in results.items():
        groups[result.mode, result.detail if result.mode == "plain" else ""].append(model_type)
    count = {
        mode: sum(result.mode == mode for result in results.values())
        for mode in ("flat", "trees", "chains", "plain", "differs")
    }
    swept, speculate = sum(count.values()), count["flat"] + count["trees"] + count["chains"]
    labels = {
        "flat": "Flat trees",
        "trees": "Padded trees",
        "chains": "Chains",
        "plain": "Plain",
        "differs": "**Differs**",
        "unbuilt": "Not swept: the tiny model could not be built or run plain",
    }
    rows = [
        f"| {labels[mode]}{f': {why}' if why else ''} | {len(names)} | {', '.join(f'`{name}`' for name in names)} |"
        for (mode, why), names in sorted(groups.items(), key=lambda group: list(labels).index(group[0][0]))
    ]
    return f"""# Models

`python -m tests.sweep` writes this page. It builds each causal language model of Transformers
{transformers.__version__} tiny, with random float32 weights and short attention windows, and compares tokens and logits
with plain `generate`, alone and in a padded batch. It also checks that `load_drafter` changes no attribute or buffer of
any module, and that each is as after the plain call.

Of the {swept} model types swept, {speculate} speculate ({speculate / swept:.0%}),
{count["plain"]} run plain and {count["differs"]} differ.

The library holds no such list. It [probes each model](architecture.md#what-a-model-can-do) on first use, and gives it
the fastest [kind of pass](architecture.md#kinds-of-pass) that reproduces its logits. A published model may do better
than its tiny copy here, for example when its attention window is longer than your text.

| Result | Count | Model types |
|---|---|---|
{chr(10).join(rows)}
"""


def main(model_types):
    transformers.logging.set_verbosity_error()
    results = {}
    for model_type in model_types or MODEL_TYPES:
        with contextlib.redirect_stdout(None):  # some models print
            results[model_type] = check(model_type)
        print(model_type, *" ".join(results[model_type]).split(), flush=True)
    if not model_types:
        write_atomically(PAGE, page(results))
    return any(result.mode == "differs" for result in results.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
