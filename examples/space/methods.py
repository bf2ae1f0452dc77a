"""The methods on offer, and the two models that they run on."""

import os
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specgen

HERE = Path(__file__).parent
DRAFTERS = HERE / "drafters" if (HERE / "drafters").is_dir() else HERE.parent / "drafters"  # a Space has its own copy
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if (cores := os.environ.get("CPU_CORES", "")).isdecimal():  # a Space sees all cores of its host, but may use only these
    torch.set_num_threads(int(cores))


def _load(size: str) -> Any:
    """Loads the model in float32, in which lossless methods give exactly the same text."""
    return AutoModelForCausalLM.from_pretrained(f"HuggingFaceTB/SmolLM2-{size}-Instruct", dtype="float32").to(DEVICE)


SMALL, LARGE = _load("135M"), _load("360M")  # ZeroGPU wants them loaded on import
TOKENIZER = AutoTokenizer.from_pretrained(SMALL.name_or_path)


@dataclass(frozen=True)
class Method:
    about: str
    model: Any
    source: Any
    options: dict[str, Any] = field(default_factory=dict)
    verifier: hf_specgen.EnsembleVerifier | None = None  # only a lossy method has one


METHODS = {
    "4-bit copy (auto)": Method(
        "SmolLM2-360M drafts for itself in 4 bits, with retrieval. Where that is no faster, retrieval drafts alone.",
        LARGE,
        "auto",
    ),
    "Retrieval": Method(
        "SmolLM2-135M drafts from tables of its own predictions, and from the text so far.",
        SMALL,
        DRAFTERS / "retrieval",
    ),
    "Draft model": Method("SmolLM2-135M drafts for SmolLM2-360M.", LARGE, SMALL),
    "ECHO": Method("The early layers of SmolLM2-135M rank retrieved drafts.", SMALL, DRAFTERS / "echo"),
    "DFlash": Method("A small network drafts a whole block for SmolLM2-135M in one pass.", SMALL, DRAFTERS / "dflash"),
    "DeLS-Spec": Method(
        "A tiny head corrects DFlash's block from left to right, for SmolLM2-135M.",
        SMALL,
        DRAFTERS / "dflash",
        {"local_head": DRAFTERS / "dels"},
    ),
    "SpecBlock": Method("Blocks of drafts grow from each other, for SmolLM2-135M.", SMALL, DRAFTERS / "specblock"),
    "H-Spec": Method("A network drafts from the keys and values of SmolLM2-135M itself.", SMALL, DRAFTERS / "hspec"),
    "FlexDraft": Method("Mask rows draft inside the last layers of SmolLM2-135M.", SMALL, DRAFTERS / "flexdraft"),
    "DIVERSED (lossy)": Method(
        "SmolLM2-360M accepts drafts of SmolLM2-135M that it would not have written. The head learned on arithmetic.",
        LARGE,
        SMALL,
        {"shape": "chain"},
        hf_specgen.EnsembleVerifier.from_pretrained(DRAFTERS / "diversed"),
    ),
}
LOSSY_BUDGET = 8  # fixed, because an automatic budget follows timing, and lossy text depends on the budget


@cache
def warm_drafter(name: str, budget: int | None) -> Any:
    """With `remember=False`, every call starts from the tables as they were saved, so visitors can share it."""
    method = METHODS[name]
    budget = budget or (LOSSY_BUDGET if method.verifier else None)
    drafter = hf_specgen.load_drafter(method.model, method.source, budget=budget, remember=False, **method.options)
    inputs = TOKENIZER("One, two, three,", return_tensors="pt").to(DEVICE)
    for extra in ({}, {"assistant_model": drafter}):
        method.model.generate(**inputs, max_new_tokens=3, do_sample=False, **extra)
    return drafter
