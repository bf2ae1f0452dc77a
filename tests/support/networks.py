"""Random drafting networks for the tiny models."""

from dataclasses import replace

import torch

from hf_specgen.checkpoints.local_heads import LoadedHead
from hf_specgen.drafters.base import Settings
from hf_specgen.drafters.dels import DeLSDrafter
from hf_specgen.drafters.dflash import DFlashDrafter
from hf_specgen.drafters.dflash2 import DFlash2Drafter
from hf_specgen.drafters.dspark import DSparkDrafter
from hf_specgen.drafters.eagle3 import Eagle3Drafter
from hf_specgen.networks.dflash import DFlash, DFlashConfig
from hf_specgen.networks.eagle3 import Eagle3, Eagle3Config
from hf_specgen.networks.layers import LayerConfig
from hf_specgen.networks.local_head import LocalHead, LocalHeadConfig
from hf_specgen.networks.vocabulary import VocabularyConfig

from .tiny import VOCABULARY

WIDTH = 64
LAYER = LayerConfig(WIDTH, 48, 4, 2, 8, 1e-6, {"rope_type": "default", "rope_theta": 100.0}, 512)
BLOCK_DRAFTERS = {
    "dflash": (DFlashDrafter, {}),
    "dflash2": (DFlash2Drafter, {"conv_size": 2, "conv_group": 16, "selector_rank": 6, "selector_top_k": 12}),
    "dspark": (DSparkDrafter, {"markov_rank": 6, "markov_kind": "rnn", "confidence_inputs": WIDTH + 6}),
}


def randomised(make, seed=0):
    """Norms too, so that no weight can be swapped for another unnoticed."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = make()
        for weight in network.parameters():
            weight.data.normal_(*((1, 0.2) if weight.ndim == 1 else (0, 1.5 / weight.shape[-1] ** 0.5)))
    return network.requires_grad_(False).eval()


def _with_tokens(kind, config, tokens, seed):
    network = randomised(lambda: kind(config), seed)
    if tokens:
        network.d2t.copy_(torch.tensor(tokens) - torch.arange(len(tokens)))
    return network


def random_dflash(tokens=None, size=VOCABULARY, seed=0, layer=LAYER, **changes):
    """`tokens` are its draft vocabulary."""
    fields = {"taps": [1, 3], "block_size": 5, "mask_token": 3, "windows": [None, None], **changes}
    config = DFlashConfig(layer, VocabularyConfig(size, len(tokens) if tokens else None), **fields)
    return _with_tokens(DFlash, config, tokens, seed)


def random_eagle3(tokens=None, size=VOCABULARY, taps=(0, 2, 3), layer=LAYER):
    vocabulary = VocabularyConfig(size, len(tokens) if tokens else None, own_head=True)
    return _with_tokens(Eagle3, Eagle3Config(layer, vocabulary, list(taps), WIDTH), tokens, 0)


def random_head(size=VOCABULARY):
    network = randomised(lambda: LocalHead(LocalHeadConfig(size, WIDTH, 12, WIDTH, 20, silu=True)))
    return LoadedHead(network, torch.arange(size) * 7 % 50)


def network_drafter(method, model, tokens=None, taps=(1, 3), retrieval=False, head_dim=LAYER.head_dim, **settings):
    layer = replace(LAYER, head_dim=head_dim)
    size, settings = len(model.get_output_embeddings().weight), Settings(**settings)
    if method == "eagle3":
        return Eagle3Drafter(model, settings, random_eagle3(tokens, size, taps, layer), retrieval=retrieval)
    kind, fields = BLOCK_DRAFTERS.get(method, (None, {}))
    network = random_dflash(tokens, size, layer=layer, taps=list(taps), **fields)
    if kind is not None:
        return kind(model, settings, network, retrieval=retrieval)
    return DeLSDrafter(model, settings, network, random_head(size), retrieval=retrieval)


class Tips:
    """Stands in for `begin`. A random network is never right, so the first two tokens of its trees are given away."""

    def __init__(self, drafter, texts):
        self.drafter, self.texts, self.begun = drafter, texts, 0

    def __call__(self, request):
        state, text = type(self.drafter).begin(self.drafter, request), self.texts[self.begun % len(self.texts)]
        self.begun += 1
        candidates = state.candidates

        def tipped(path):
            place = len(state.tokens) - len(request.prompt) + len(path)
            tip = [(token, 0.8) for token in text[place : place + 1] if len(path) < 2]
            return tip + [(token, min(chance, 0.8)) for token, chance in candidates(path) if (token, 0.8) not in tip]

        state.candidates = tipped
        return state
