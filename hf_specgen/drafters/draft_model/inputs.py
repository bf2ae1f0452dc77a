"""What a draft model needs of the target's call beside its tokens: encoder states, images or audio."""

import inspect
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from ...hf.config import is_multimodal, text_config
from ...hf.generate_call import Call, neutral_call
from ...hf.placement import input_device


def encoder_states(draft_model: Any, call: Call, row: int) -> dict[str, Any] | None:
    """The target's, for a decoder that was made to attend to them, as Distil-Whisper's is."""
    encoded = call.model_kwargs.get("encoder_outputs")
    if encoded is None or "encoder_outputs" not in inspect.signature(draft_model.forward).parameters:
        return None
    states = encoded[0][row, None]
    if states.shape[-1] != text_config(draft_model).hidden_size:
        return None
    return {"encoder_outputs": BaseModelOutput(states.to(input_device(draft_model), draft_model.dtype))}


def call_with_media(draft_model: Any, call: Call) -> Call | None:
    """The draft model's own call for the same rows, if they have images or audio and it takes such inputs."""
    names = inspect.signature(draft_model.forward).parameters
    if not call.media or not is_multimodal(draft_model):
        return None
    device = input_device(draft_model)
    arguments = {
        "input_ids" if name == "inputs" else name: one.to(device) if isinstance(one, Tensor) else one
        for name, one in call.media.items()
        if name in (*names, "inputs")
    }
    if (copies := call.config.num_return_sequences or 1) > 1:
        arguments.update(num_return_sequences=copies, do_sample=True)
    return neutral_call(draft_model, arguments, steps=call.max_length - call.input_ids.shape[1])
