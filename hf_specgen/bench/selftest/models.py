"""Models and drafting networks with random weights."""

from functools import cache
from typing import Any

import torch
import transformers
from torch import nn
from transformers.initialization import no_init_weights

from ...checkpoints.local_heads import LoadedHead
from ...networks.dflash import DFlash, DFlashConfig
from ...networks.eagle3 import Eagle3, Eagle3Config
from ...networks.layers import LayerConfig
from ...networks.local_head import LocalHead, LocalHeadConfig
from ...networks.vocabulary import VocabularyConfig

WIDTH, VOCABULARY = 128, 320
# Width, intermediate size, layers, heads, heads of keys and vocabulary. The large ones are those of Llama 3.
SHAPES = {
    "tiny": (WIDTH, 256, 3, 2, 1, VOCABULARY),
    "1B": (2048, 8192, 16, 32, 8, 128256),
    "8B": (4096, 14336, 32, 32, 8, 128256),
}
_LAYER = LayerConfig(WIDTH, 256, 2, 1, 64, 1e-6, {"rope_type": "default", "rope_theta": 1e4}, 4096)
_TAPS, _RANDOM_NUMBERS = [1, 2], 1 << 22


def config_of(shape: str, window: int | None = None) -> Any:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    sizes = dict(zip(names.split(), SHAPES[shape], strict=True), max_position_embeddings=4096, eos_token_id=None)
    if window is not None:
        return transformers.MistralConfig(**sizes, sliding_window=window)
    return transformers.LlamaConfig(**sizes, tie_word_embeddings=shape == "1B")


def parameter_count(shape: str) -> int:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config_of(shape)).num_parameters()


def random_model(shape: str, device: torch.device, dtype: torch.dtype, window: int | None = None) -> Any:
    with torch.device(device), no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config_of(shape, window), dtype=dtype)
    model.tie_weights()
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return _randomised(model)


tiny_model = cache(random_model)  # checks share these, and with them their graphs


def dflash() -> DFlash:
    return _randomised(DFlash(DFlashConfig(_LAYER, VocabularyConfig(VOCABULARY), _TAPS, 8, 3, [None, None])))


def eagle3() -> Eagle3:
    return _randomised(Eagle3(Eagle3Config(_LAYER, VocabularyConfig(VOCABULARY, own_head=True), _TAPS, WIDTH)))


def local_head() -> LoadedHead:
    head = LocalHead(LocalHeadConfig(VOCABULARY, WIDTH, 16, WIDTH, 32))
    return LoadedHead(_randomised(head), torch.arange(VOCABULARY))


@torch.no_grad()
def _randomised(module: nn.Module) -> Any:
    """With the usual small weights, a model would repeat one token, and any draft would look right.

    A large matrix repeats one run of random numbers, since a CPU is slow to draw a billion.
    """
    generator = torch.Generator().manual_seed(0)
    for weight in module.parameters():
        if weight.ndim == 1:
            weight.fill_(1)
            continue
        count = min(weight.numel(), _RANDOM_NUMBERS + 1)  # odd, so that rows do not repeat
        numbers = (torch.randn(count, generator=generator) * 1.5 / weight.shape[1] ** 0.5).to(weight)
        for part in weight.view(-1).split(count):
            part.copy_(numbers[: len(part)])
    return module.requires_grad_(False).eval()
