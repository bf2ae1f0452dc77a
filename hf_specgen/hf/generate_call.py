"""Everything that uses the private names of Transformers' `generate`."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    GenerationMixin,
    LogitsProcessorList,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput, GenerationMode
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from ..core.tree import MAX_NODES
from .placement import input_device
from .versions import CACHE_NAMES
from .view import make_view

PREFILL_ONLY_INPUTS = frozenset({"inputs_embeds", *MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL})
NO_REMEDY = "choose another model, or leave out `assistant_model`"
_ASSISTED_OPTIONS = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")
_MODE_OPTIONS = ("penalty_alpha", "dola_layers", "constraints", "force_words_ids")


@dataclass
class Call:
    """A `generate` call after Transformers has prepared its inputs, cache, processors and criteria."""

    model: Any
    input_ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: Any
    model_kwargs: dict[str, Any]
    streamer: Any = None
    max_depth: int = MAX_NODES
    source: Tensor | None = field(default=None, repr=False)  # what an encoder was given
    # The tensors that the caller passed, if they include images or audio. `generate` replaces those by their features.
    media: dict[str, Any] = field(default_factory=dict, repr=False)

    def returns(self, name: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{name}"))

    @property
    def cache_name(self) -> str:
        return next((name for name in CACHE_NAMES if name in self.model_kwargs), CACHE_NAMES[0])

    @property
    def cache(self) -> Any:
        return self.model_kwargs.get(self.cache_name)

    @property
    def cache_escapes(self) -> bool:
        """Whether the caller can see the cache afterwards, because it is returned or is the caller's own."""
        return bool(self.config.return_dict_in_generate) or self.brings_cache

    @property
    def brings_cache(self) -> bool:
        return bool(getattr(self.cache, "_is_user_defined", False))

    @property
    def max_length(self) -> int:
        return self.criteria.max_length or self.config.max_length

    @cached_property
    def padding_token(self) -> int | None:
        """What a row gets once it has ended; None if it goes on writing."""
        pad = self.config._pad_token_tensor
        ends = any(hasattr(criterion, "eos_token_id") for criterion in self.criteria)
        return int(pad) if ends and pad is not None else None

    @property
    def attention_mask(self) -> Tensor | None:
        return self.model_kwargs.get(
            "decoder_attention_mask" if self.model.config.is_encoder_decoder else "attention_mask"
        )

    def prompts(self) -> list[list[int]]:
        """Each row's tokens, without padding."""
        mask = self.attention_mask
        if mask is None or mask.shape != self.input_ids.shape:
            return self.input_ids.tolist()
        return [ids[seen.to(ids.device).bool()].tolist() for ids, seen in zip(self.input_ids, mask, strict=True)]

    def encoder_inputs(self, row: int) -> dict[str, Tensor] | None:
        if self.source is None:
            return None
        inputs = {"inputs": self.source[row * len(self.source) // len(self.input_ids), None]}
        if (mask := self.model_kwargs.get("attention_mask")) is not None:
            inputs["attention_mask"] = mask[row, None]
        return inputs

    def without_rows(self) -> "Call":
        kwargs = {**self.model_kwargs, "attention_mask": None}
        return replace(self, input_ids=self.input_ids[:0], model_kwargs=kwargs)

    def on(self, model: Any) -> "Call":
        return replace(self, model=model, model_kwargs=dict(self.model_kwargs))


def _resolve_config(model: Any, arguments: dict[str, Any]) -> Any:
    """The settings that `generate` will use. Calling its own routine for them would repeat its warnings."""
    config = copy.deepcopy(arguments.get("generation_config") or GenerationConfig())
    for name, value in vars(model.generation_config).items():
        if getattr(config, name, None) is None:
            setattr(config, name, value)
    for name in vars(config).keys() & arguments.keys():
        setattr(config, name, arguments[name])
    return config


def other_decoding_method(model: Any, arguments: dict[str, Any]) -> str | None:
    """Why this call does not end in the plain greedy or sampling loop, if it does not."""
    config = _resolve_config(model, arguments)
    if config.top_k is None and "top_k" not in arguments:
        config.top_k = config._get_default_generation_params()["top_k"]
    mode = config.get_generation_mode()
    if arguments.get("custom_generate") is not None:
        return "`custom_generate` brings its own loop: leave it out"
    if mode is GenerationMode.ASSISTED_GENERATION:
        asked = [name for name in _ASSISTED_OPTIONS if getattr(config, name, None)]
        return f"Transformers' own assisted generation runs instead: leave out `{'`, `'.join(asked)}`"
    if mode not in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE):
        return f"{mode.value.replace('_', ' ')} cannot use drafts: {_remedy_for_mode(model, config)}"
    if config.cache_implementation == "paged":
        return "continuous batching has its own loop: leave out `cache_implementation='paged'`"
    if config.token_healing:
        return "token healing needs the stock loop: pass `token_healing=False`"
    synced = arguments.get("synced_gpus")
    if synced or (synced is None and (is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model))):
        return (
            "devices that are kept in sync must all take the same number of steps: generate with a copy of the model "
            "that is not sharded, and `synced_gpus=False`"
        )
    if any(getattr(type(model), name) is not getattr(GenerationMixin, name) for name in ("_sample", "_prefill")):
        return f"{type(model).__name__} has its own decoding loop: {NO_REMEDY}"
    return None


def _remedy_for_mode(model: Any, config: Any) -> str:
    if (config.num_beams or 1) == 1:
        asked = [name for name in _MODE_OPTIONS if getattr(config, name, None)]
        return f"leave out `{'`, `'.join(asked)}`"
    if model.main_input_name != "input_ids":
        return "pass `num_beams=1`, or `generate_kwargs={'num_beams': 1}` to the speech pipeline, whose default is 5"
    return "pass `num_beams=1`"


def ensemble_weight(model: Any, arguments: dict[str, Any]) -> Any:
    return _resolve_config(model, arguments).assistant_ensemble_weight


def undo_assistant_changes(model: Any, arguments: dict[str, Any]) -> None:
    """Whisper drops `begin_suppress_tokens` on seeing any assistant, which can change the text."""
    if hasattr(model, "_retrieve_logit_processors") and arguments.get("begin_suppress_tokens", ()) is None:
        arguments["begin_suppress_tokens"] = model.generation_config.begin_suppress_tokens


def prompt_length(model: Any, arguments: dict[str, Any]) -> int:
    names = ["decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids", "inputs"]
    lengths = [arguments[name].shape[-1] for name in names if arguments.get(name) is not None]
    return lengths[0] if lengths else int(arguments.get("inputs_embeds") is None)


def generate_through(decode: Callable[[Call], Any], model: Any, arguments: dict[str, Any]) -> Any:
    """Let `generate` prepare the call, then hand it to `decode` in place of the stock loop."""
    config, arguments = _resolve_config(model, arguments), dict(arguments)
    arguments.pop("custom_generate", None)
    # A custom loop is given neither the tokenizer nor the streamer.
    if config.stop_strings is not None and arguments.get("tokenizer") is not None:
        criteria = list(arguments.get("stopping_criteria") or [])
        if not any(type(criterion) is StopStringCriteria for criterion in criteria):
            criteria.insert(0, StopStringCriteria(arguments["tokenizer"], config.stop_strings))
        arguments.update(stopping_criteria=StoppingCriteriaList(criteria), stop_strings=None)
    encodes = model.config.is_encoder_decoder and not any(
        arguments.get(name) is not None for name in ("encoder_outputs", "inputs_embeds")
    )

    def loop(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        inputs_tensor: Tensor,
        **model_kwargs: Any,
    ) -> Any:
        call = Call(model, input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs)
        call.streamer = arguments.get("streamer")
        call.source, call.media = inputs_tensor if encodes else None, _media_in(model, arguments)
        if config.num_assistant_tokens is not None:
            call.max_depth = int(config.num_assistant_tokens)
        return decode(call)

    # False keeps an attached drafter out of this inner call.
    return GenerationMixin.generate(model, custom_generate=loop, assistant_model=False, **arguments)


def _media_in(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    media = {name for name in MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL if arguments.get(name) is not None}
    if model.config.is_encoder_decoder or not media:
        return {}
    return {name: one for name, one in arguments.items() if name in media or isinstance(one, Tensor)}


def prepare_own_call(
    model: Any, rows: list[list[int]], encoded: dict[str, Any] | None = None, steps: int = 2, masked: int = 0
) -> Call:
    """A greedy call of our own, free of the user's settings, for probes, timing and draft models.

    The rows are equally long. The first `masked` tokens of the last one count as padding.
    """
    ids = torch.tensor(rows, device=input_device(model))
    if model.config.is_encoder_decoder:
        arguments = {**(encoded or {}), "decoder_input_ids": ids, "decoder_start_token_id": rows[0][0]}
    else:
        arguments = {**(encoded or {}), "input_ids": ids, "attention_mask": torch.ones_like(ids)}
        arguments["attention_mask"][-1, :masked] = 0
    return neutral_call(model, arguments, steps)


def neutral_call(model: Any, arguments: dict[str, Any], steps: int) -> Call:
    arguments.update(max_new_tokens=steps, use_cache=True, pad_token_id=0)
    return generate_through(lambda call: call.on(model), without_defaults(model), arguments)


def without_defaults(model: Any) -> Any:
    """A view, because `generate` fills every gap from the model's own settings, and stores positions on some models."""
    view = make_view(model)
    vars(view)["generation_config"] = GenerationConfig()
    return view


def decode_plainly(call: Call) -> Any:
    return call.model._sample(
        call.input_ids, call.processors, call.criteria, call.config, streamer=call.streamer, **call.model_kwargs
    )


def compile_options(call: Call) -> dict[str, Any] | None:
    """The arguments of `torch.compile`, if the plain loop would compile this call, as it does with a static cache."""
    if not call.model._valid_auto_compile_criteria(call.model_kwargs, call.config):
        return None
    return (call.config.compile_config or call.model._default_compile_config()).to_dict()


def prefill(call: Call) -> Any:
    return call.model._prefill(
        call.input_ids, call.config, call.model_kwargs, is_first_iteration=not call.config.is_assistant
    )


def one_step_on(model: Any, outputs: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The model's inputs with masks and positions grown by one token."""
    return model._update_model_kwargs_for_generation(
        outputs, dict(model_kwargs), is_encoder_decoder=model.config.is_encoder_decoder
    )


def chosen_hidden_states(option: Any) -> list[int] | None:
    """The indices that `output_hidden_states` names, or None if it only says yes or no."""
    if option is None or isinstance(option, bool):
        return None
    return [option] if isinstance(option, int) else list(option)


def hidden_states_of(outputs: Any) -> Any:
    return outputs.get("hidden_states") or outputs.get("decoder_hidden_states")


def hidden_states_along(outputs: Any, paths: Sequence[Sequence[int]]) -> list[Any]:
    """From a pass over trees, the hidden states that plain steps along these equally long paths would return."""
    shape, layers = outputs.logits.shape[:2], hidden_states_of(outputs)

    def pick(states: Tensor | None, nodes: Sequence[int]) -> Tensor | None:
        if states is None:
            return None
        axis = next(axis for axis in range(states.ndim) if states.shape[axis : axis + 2] == shape)
        rows = [states.narrow(axis, row, 1).narrow(axis + 1, node, 1) for row, node in enumerate(nodes)]
        return torch.cat(rows, dim=axis)

    return [layers and tuple(pick(states, nodes) for states in layers) for nodes in zip(*paths, strict=True)]


def build_output(call: Call, sequences: Tensor, scores: Any, logits: Any, hidden_states: list[Any], cache: Any) -> Any:
    if not call.config.return_dict_in_generate:
        return sequences
    shared: dict[str, Any] = {"sequences": sequences, "scores": scores, "logits": logits, CACHE_NAMES[0]: cache}
    hidden: Any = tuple(hidden_states) if call.returns("hidden_states") else None
    if not call.model.config.is_encoder_decoder:
        return GenerateDecoderOnlyOutput(hidden_states=hidden, **shared)
    encoded = call.model_kwargs["encoder_outputs"].get("hidden_states") if hidden else None
    return GenerateEncoderDecoderOutput(encoder_hidden_states=encoded, decoder_hidden_states=hidden, **shared)
