"""The real checkpoints. These tests are off by default.

Run them with `HF_SPECGEN_PUBLISHED=1 pytest -n0 tests/checkpoints/published/test_real_weights.py`.

It downloads about 30 GB, and has never been run. The floors are far below the papers' figures, and far
above what a wrong tap or shift would give.
"""

import os

import pytest
import torch
import transformers

from hf_specgen import load_drafter

pytestmark = pytest.mark.skipif(
    not os.environ.get("HF_SPECGEN_PUBLISHED"), reason="downloads Qwen3-8B and its drafters"
)
Z_LAB = "z-lab/Qwen3-8B-DFlash-b16"
QUESTION = "A train covers 180 km in 2.5 hours. How far does it go in 4 hours at that speed? Explain each step."


@pytest.fixture(scope="module")
def tokens_per_pass():
    model = transformers.AutoModelForCausalLM.from_pretrained("Qwen/Qwen3-8B", dtype=torch.bfloat16, device_map="auto")
    inputs = transformers.AutoTokenizer.from_pretrained("Qwen/Qwen3-8B").apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )

    def measure(source, **options):
        drafter = load_drafter(model, source, budget=16, **options)
        model.generate(**inputs.to(model.device), max_new_tokens=256, do_sample=False, assistant_model=drafter)
        return drafter.stats.tokens_per_pass

    return measure


@pytest.mark.parametrize(
    ("source", "least"),
    [
        (Z_LAB, 4),
        ("deepseek-ai/dflash_qwen3_8b_block7", 3.5),
        ("RedHatAI/Qwen3-8B-speculator.dflash", 3),
        ("RedHatAI/Qwen3-8B-speculator.eagle3", 2),
        ("AngelSlim/Qwen3-8B_eagle3", 2),
    ],
)
def test_drafts_are_accepted(tokens_per_pass, source, least):
    assert tokens_per_pass(source) > least


def test_the_published_head_does_no_harm(tokens_per_pass):
    fused = tokens_per_pass(Z_LAB, local_head="dt3t/DeLS-Spec-Weights/qwen3-8b", shape="chain")
    assert fused > 0.97 * tokens_per_pass(Z_LAB, shape="chain")
