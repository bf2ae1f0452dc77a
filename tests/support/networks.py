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
from hf_specgen.drafters.flexdraft import FlexDraftDrafter
from hf_specgen.drafters.hspec import HSpecDrafter
from hf_specgen.drafters.specblock import SpecBlockDrafter
from hf_specgen.hf.config import layer_count
from hf_specgen.hf.placement import generating_model
from hf_specgen.networks.dflash import DFlash, DFlashConfig
from hf_specgen.networks.eagle3 import Eagle3, Eagle3Config
from hf_specgen.networks.flexdraft import FlexDraft, FlexDraftConfig
from hf_specgen.networks.hspec import HSpec, HSpecConfig
from hf_specgen.networks.layers import LayerConfig
from hf_specgen.networks.local_head import LocalHead, LocalHeadConfig
from hf_specgen.networks.mamba import MambaConfig
from hf_specgen.networks.shared_embeddings import share_embeddings
from hf_specgen.networks.specblock import SpecBlock, SpecBlockConfig
from hf_specgen.networks.vocabulary import VocabularyConfig
from hf_specgen.training.target_layers import layer_like_target, readable_layers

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


def random_specblock(tokens=None, size=VOCABULARY, taps=(0, 2, 3), context_slots=1):
    vocabulary = VocabularyConfig(size, len(tokens) if tokens else None)
    config = SpecBlockConfig(replace(LAYER, head_norms=False), vocabulary, list(taps), WIDTH, 2, 3, context_slots)
    network = _with_tokens(SpecBlock, config, tokens, 0)
    network.rank_head[2].weight[3] = network.rank_head[2].weight[:3].mean(dim=0)  # so that it never gives up
    return network


def random_hspec(model, tokens=None, size=VOCABULARY, taps=(1, 3)):
    layers, vocabulary = readable_layers(model)[-1:], VocabularyConfig(size, len(tokens) if tokens else None)
    sizes = layer_like_target(model, layers, 48), vocabulary, MambaConfig(4, 8, 3, 2, 3)
    config = HSpecConfig(*sizes, list(taps), 5, 3, ["mamba", "attention", "mlp"], layers, [None])
    return _with_tokens(HSpec, config, tokens, 0)


def random_flexdraft(model, tokens=None, size=VOCABULARY):
    first, vocabulary = layer_count(model) - 2, VocabularyConfig(size, len(tokens) if tokens else None)
    config = FlexDraftConfig(layer_like_target(model, [first, first + 1], 0), vocabulary, first, 2, 5, 12, True, True)
    return _with_tokens(FlexDraft, config, tokens, 0)


def random_head(size=VOCABULARY):
    network = randomised(lambda: LocalHead(LocalHeadConfig(size, WIDTH, 12, WIDTH, 20, silu=True)))
    return LoadedHead(network, torch.arange(size) * 7 % 50)


def network_drafter(method, model, tokens=None, taps=(1, 3), head_dim=LAYER.head_dim, **options):
    layer, size = replace(LAYER, head_dim=head_dim), len(model.get_output_embeddings().weight)
    settings = Settings(**{name: options.pop(name) for name in vars(Settings()) if name in options})
    if method == "eagle3":
        return Eagle3Drafter(model, settings, random_eagle3(tokens, size, taps, layer), **options)
    if method == "specblock":
        return SpecBlockDrafter(model, settings, random_specblock(tokens, size, taps), **options)
    if method in ("hspec", "flexdraft"):
        share_embeddings(model := generating_model(model))
        if method == "hspec":
            return HSpecDrafter(model, settings, random_hspec(model, tokens, size, taps), **options)
        return FlexDraftDrafter(model, settings, random_flexdraft(model, tokens, size), **options)
    kind, fields = BLOCK_DRAFTERS.get(method, (None, {}))
    network = random_dflash(tokens, size, layer=layer, taps=list(taps), **fields)
    if kind is not None:
        return kind(model, settings, network, **options)
    return DeLSDrafter(model, settings, network, random_head(size), **options)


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
