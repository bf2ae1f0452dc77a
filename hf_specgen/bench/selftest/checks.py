"""Every fast path against plain decoding, on a tiny random model."""

import copy
import threading
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ...api.loading import load_drafter
from ...drafters.base import Drafter, Settings
from ...drafters.dels import DeLSDrafter
from ...drafters.dflash import DFlashDrafter
from ...drafters.eagle3 import Eagle3Drafter
from ...kernels.samples import Heads
from ...utils.cuda_graphs import has_graphs
from . import models
from .steps import Failure, Skip

NEW_TOKENS, BUDGET = 32, 16
NETWORK_BUDGET = 128  # a random network is right only by luck, so it gets many guesses
NEAR_TIE = 0.25  # standard deviations of the logits, by which rounding may let another token win
Make = Callable[[Any, Settings], Drafter[Any]]


def _loaded(source: Callable[[Any], Any]) -> Make:
    return lambda model, settings: load_drafter(model, source(model), budget=settings.budget, graphs=settings.graphs)


DRAFTERS: dict[str, Make] = {
    "retrieval": _loaded(lambda _: "retrieval"),
    "echo": _loaded(lambda _: "echo"),
    "self": _loaded(lambda _: "self"),
    "model": _loaded(copy.deepcopy),
    "dflash": lambda model, settings: DFlashDrafter(model, settings, models.dflash()),
    "dels": lambda model, settings: DeLSDrafter(model, settings, models.dflash(), models.local_head()),
    "eagle3": lambda model, settings: Eagle3Drafter(model, settings, models.eagle3()),
}


def all_checks(device: torch.device) -> dict[str, Callable[[], str]]:
    check, sampled = partial(same_text, device), {"do_sample": True, "temperature": 0.7}
    return {
        "retrieval": check,
        "sampling, top-k and top-p": partial(check, **sampled, top_k=20, top_p=0.9),
        "sampling, min-p": partial(check, **sampled, top_k=0, min_p=0.1),
        "a batch": partial(check, lengths=(40, 9, 21)),
        "a repetition penalty": partial(check, repetition_penalty=1.3),
        "a sliding window": partial(check, window=24),
        "a static cache": partial(check, cache_implementation="static"),
        "a draft model": partial(check, "model", lengths=(40, 9)),
        "multi-draft": partial(check, "model", verifier="multi-draft", do_sample=True, top_k=1),
        "DFlash": partial(check, "dflash", budget=NETWORK_BUDGET),
        "DeLS-Spec": partial(check, "dels", budget=NETWORK_BUDGET),
        "EAGLE-3": partial(check, "eagle3", budget=NETWORK_BUDGET),
        "ECHO": partial(check, "echo"),
        "graphs beside other threads": partial(beside_another_thread, device),
        "the Triton kernel for rotary embeddings": partial(rotary_kernel, device),
        "bfloat16": partial(check, dtype=torch.bfloat16),
        "float16": partial(check, dtype=torch.float16),
        "a 4-bit copy": partial(check, "self"),
    }


def same_text(
    device: torch.device,
    drafter: str = "retrieval",
    dtype: torch.dtype = torch.float32,
    lengths: tuple[int, ...] = (40,),
    window: int | None = None,
    budget: int = BUDGET,
    **options: Any,
) -> str:
    if drafter == "self" and device.type != "cpu" and find_spec("bitsandbytes") is None:
        raise Skip("it needs the `bnb` extra")
    model = models.tiny_model("tiny", device, dtype, window)
    return compare(model, DRAFTERS[drafter](model, Settings(budget)), _prompts(lengths, device) | options)


def compare(model: Any, drafter: Drafter[Any], arguments: dict[str, Any]) -> str:
    """Raises `Failure` unless two calls give the plain text, and drafts are accepted."""
    arguments = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "num_beams": 1, **arguments}
    only_ours = {name: arguments.pop(name) for name in ("verifier", "cache_implementation") if name in arguments}
    torch.manual_seed(0)
    plain = model.generate(**arguments)
    for _ in range(2):  # retrieval knows the answer in the second
        torch.manual_seed(0)
        output = model.generate(**arguments, **only_ours, assistant_model=drafter, return_dict_in_generate=True)
        if output.speculation.fallback is not None:
            raise Failure(f"it ran plain: {output.speculation.fallback}")
        if not torch.equal(output.sequences, plain):
            _check_near_ties(model, output.sequences, arguments["input_ids"].shape[1])
    if not drafter.stats.accepted:
        raise Failure("no draft was accepted")
    graphs = drafter.runner_for(model).graph_count
    return f"{drafter.stats.tokens_per_row_pass:.1f} tokens a pass" + (f", {graphs} graphs so far" if graphs else "")


@torch.no_grad()
def _check_near_ties(model: Any, sequences: Tensor, prompt_length: int) -> None:
    if model.dtype == torch.float32:
        raise Failure("the text differs from plain decoding's")
    logits = model(sequences[:, :-1]).logits[0, prompt_length - 1 :].float()
    behind = logits.amax(dim=-1) - logits.gather(1, sequences[0, prompt_length:, None])[:, 0]
    if not (worst := (behind / logits.std(dim=-1)).max().item()) < NEAR_TIE:
        raise Failure(f"a token's logit was {worst:.2f} standard deviations behind the best")


def beside_another_thread(device: torch.device) -> str:
    """While graphs are recorded, another thread allocates, multiplies and reads on the same device."""
    if not has_graphs(device):
        raise Skip("this device has no CUDA graphs")
    done, errors = threading.Event(), []

    def work() -> None:
        try:
            while not done.wait(0.001):
                ones = torch.ones((256, 256), device=device)
                if (ones @ ones).mean().item() != 256:
                    errors.append("a wrong result")
        except RuntimeError as error:
            errors.append(str(error))

    model, thread = models.random_model("tiny", device, torch.float32), threading.Thread(target=work)
    thread.start()
    try:
        found = compare(model, load_drafter(model, budget=BUDGET), _prompts((40,), device))
    finally:
        done.set()
        thread.join()
    if errors:
        raise Failure(f"the other thread met {errors[0]}")
    return found


def rotary_kernel(device: torch.device) -> str:
    """A call takes a mismatch for another kind of rotation and logs nothing, so this tries a kind that must match."""
    if device.type != "cuda" or find_spec("triton") is None:
        raise Skip("it needs CUDA and the `triton` extra")
    from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

    from ...kernels.triton.checks import rotation_passes

    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        if not rotation_passes(apply_rotary_pos_emb, Heads(device, dtype, 32, 8, 128), 128, True):
            raise Failure(f"it is not used in {dtype}")
    return "it agrees with Llama's"


def _prompts(lengths: tuple[int, ...], device: torch.device) -> dict[str, Any]:
    ids = torch.randint(4, models.VOCABULARY, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}
