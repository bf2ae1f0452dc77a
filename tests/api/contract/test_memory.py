import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hf_specgen

from ...support.releases import CACHE
from ...support.tiny import random_prompts, tiny_model


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_nothing_grows_with_the_square_of_the_prompt_or_holds_all_its_logits(oracle):
    model = tiny_model(vocab_size=512, max_position_embeddings=4096)
    with LargestTensor() as largest:
        oracle.check(model, random_prompts([2000]))
    assert largest.size < 2000 * 128


def test_sliding_layers_forget():
    model, held = tiny_model("mistral"), []

    def note(_model, _inputs, outputs):
        held.append(outputs[CACHE].layers[0].keys.untyped_storage().nbytes())

    drafter = hf_specgen.load_drafter(model, budget=4)
    model.register_forward_hook(note)
    model.generate(**random_prompts(), max_new_tokens=480, assistant_model=drafter)
    assert max(held) < 200 * 2 * 16 * 4
