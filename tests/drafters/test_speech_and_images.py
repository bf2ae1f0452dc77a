"""A draft model gets the call's audio and images. A twin of the model shows that, since it is then always right."""

import copy

import pytest
import torch
import transformers

from hf_specgen import load_drafter

from ..api.contract.test_models import qwen_vl
from ..support.tiny import tiny_model

TOKENS, DRAFTS = 25, 7


def passes_with(model, draft_model, inputs):
    drafter, inputs = (
        load_drafter(model, draft_model, budget=DRAFTS + 1, shape="chain"),
        {**inputs, "max_new_tokens": TOKENS},
    )
    torch.manual_seed(0)
    plain = model.generate(**inputs)
    torch.manual_seed(0)
    assert torch.equal(model.generate(**inputs, assistant_model=drafter), plain)
    return drafter.stats.passes


@pytest.mark.parametrize("rows", [1, 2])
def test_a_whisper_decoder_attends_to_the_targets_encoder_states(rows):
    sizes = {"num_mel_bins": 8, "max_source_positions": 15, "begin_suppress_tokens": None, "tie_word_embeddings": False}
    model = tiny_model("whisper", auto=transformers.AutoModelForSpeechSeq2Seq, **sizes)
    decoder = transformers.WhisperForCausalLM(copy.deepcopy(model.config)).eval()
    decoder.load_state_dict(model.state_dict(), strict=False)
    audio = torch.randn(rows, 8, 30, generator=torch.Generator().manual_seed(0))
    assert passes_with(model, decoder, {"input_features": audio}) == 4


def llava(rows):
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    model = tiny_model("llava", auto=transformers.AutoModelForImageTextToText, vision_config=vision)
    model.lm_head.weight.data[3] = 0  # it must not write the image token
    ids = torch.tensor([[5, 3, 3, 3, 3, 8, 9], [0, 0, 3, 3, 3, 3, 7]])[:rows]
    pixels = torch.randn(rows, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return model, {"input_ids": ids, "attention_mask": (ids > 0).long(), "pixel_values": pixels}


@pytest.mark.parametrize("make", [lambda: llava(1), lambda: llava(2), qwen_vl])
def test_a_vision_model_sees_the_image(make, tmp_path):
    model, inputs = make()
    model.save_pretrained(tmp_path)
    assert passes_with(model, tmp_path, inputs) == 4


def test_each_returned_sequence_has_its_rows_image():
    model, inputs = llava(2)
    assert (
        passes_with(model, copy.deepcopy(model), {**inputs, "do_sample": True, "top_k": 1, "num_return_sequences": 2})
        == 4
    )


def test_a_draft_model_that_cannot_take_the_image_reads_the_text(caplog):
    (model, inputs), (other, _) = llava(1), qwen_vl()
    assert passes_with(model, other, inputs) > 4
    assert "reads only the text of the prompt" in caplog.text
