"""Reads SpecBlock checkpoints in their authors' format."""

from dataclasses import replace
from typing import Any

from ...hf.config import layer_count
from ...networks.assembly import assemble
from ...networks.specblock import BRANCHING, SpecBlock, SpecBlockConfig
from .checkpoint import Checkpoint, load_file, tensors_in
from .common import LAYER_KEYS, layer_config, vocabulary_and_weights
from .keys import refuse_unknown_keys

MAPPING_FILE = "vocab_mapping.pt"
_KEYS = ("diffspec_draft_token_num", "rank_classes", "draft_vocab_size")
_INPUTS = ("position_queries", "condition_norm", "token_norm", "query_norm", "fuse", "embed_tokens")
_NAMES = {"fc": "input_layer.condition_proj", **{name: f"input_layer.{name}" for name in _INPUTS}}


def read_specblock(checkpoint: Checkpoint, model: Any) -> SpecBlock | None:
    config, depth = checkpoint.config, layer_count(model)
    if "SpecBlock" not in str(config.get("architectures")):
        return None
    refuse_unknown_keys(checkpoint, config, (*_KEYS, *LAYER_KEYS))
    if (classes := checkpoint.setting(config, "rank_classes", int, len(BRANCHING))) != len(BRANCHING):
        raise checkpoint.unsupported(f"a rank head with {classes} classes")
    drafts = checkpoint.setting(config, "diffspec_draft_token_num", int, 7)
    if not drafts or not (layers := checkpoint.setting(config, "num_hidden_layers", int, 1)):
        raise checkpoint.invalid("it has no slots or no layers")
    if (path := checkpoint.find(MAPPING_FILE)) is not None:  # the authors' code prefers it to the weights' own copy
        checkpoint.tensors.update(tensors_in(load_file(path), str(path)))
    sizes = checkpoint.setting(config, "vocab_size", int), checkpoint.setting(config, "draft_vocab_size", int, 32000)
    vocabulary, weights = vocabulary_and_weights(checkpoint, *sizes)
    layer = layer_config(checkpoint, config, head_norms=False)
    found = SpecBlockConfig(
        layer,
        replace(vocabulary, own_embedding="input_layer.embed_tokens.weight" in weights, own_head=True),
        [2, depth // 2, depth - 3],
        checkpoint.setting(config, "target_hidden_size", int, layer.hidden_size),
        layers,
        drafts,
        context_slots=drafts,
    )
    return assemble(SpecBlock, found, weights, checkpoint.name, _name_in_file)


def _name_in_file(name: str) -> str:
    module, dot, rest = name.partition(".")
    return _NAMES.get(module, module) + dot + rest
