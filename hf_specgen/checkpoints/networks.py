"""Networks inside a saved drafter: each has a name, a configuration, and weights under that name."""

from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from ..networks.assembly import assemble
from ..networks.dflash import DFlash, DFlashConfig
from ..networks.eagle3 import Eagle3, Eagle3Config
from ..networks.ensemble_head import EnsembleHead, EnsembleHeadConfig
from ..networks.flexdraft import FlexDraft, FlexDraftConfig
from ..networks.hspec import HSpec, HSpecConfig
from ..networks.layers import LayerConfig
from ..networks.local_head import LocalHead, LocalHeadConfig
from ..networks.mamba import MambaConfig
from ..networks.specblock import SpecBlock, SpecBlockConfig
from ..networks.vocabulary import VocabularyConfig
from .contents import Contents

COUNTS = "unigram_counts"
_KINDS: dict[str, Any] = {
    "dflash": (DFlash, DFlashConfig),
    "eagle3": (Eagle3, Eagle3Config),
    "ensemble_head": (EnsembleHead, EnsembleHeadConfig),
    "flexdraft": (FlexDraft, FlexDraftConfig),
    "hspec": (HSpec, HSpecConfig),
    "specblock": (SpecBlock, SpecBlockConfig),
    "local_head": (LocalHead, LocalHeadConfig),
}
_NESTED = {"layer": LayerConfig, "vocabulary": VocabularyConfig, "mamba": MambaConfig}


def kind_of(network: Any) -> str:
    return next(name for name, (kind, _) in _KINDS.items() if isinstance(network, kind))


def with_network(contents: Contents, network: Any, weights: dict[str, Tensor] | None = None) -> Contents:
    part = kind_of(network)
    tensors = {f"{part}.{name}": one for name, one in (weights or network.state_dict()).items()}
    networks = {**contents.networks, part: asdict(network.config)}
    return replace(contents, tensors=contents.tensors | tensors, networks=networks)


def saved_network(contents: Contents, part: str, source: str) -> Any:
    """The network saved under the name `part`, or None if there is none."""
    if (saved := contents.networks.get(part)) is None:
        return None
    kind, config_kind = _KINDS[part]
    try:
        config = config_kind(**{key: _NESTED[key](**one) if key in _NESTED else one for key, one in saved.items()})
        return assemble(kind, config, contents.under(part), source)
    except (TypeError, AttributeError, KeyError) as error:
        raise ValueError(
            f"The drafter in {source!r} is damaged (its settings for {part} are not valid): copy or train it again."
        ) from error


def in_16_bits(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: one.bfloat16() if one.is_floating_point() else one for name, one in weights.items()}
