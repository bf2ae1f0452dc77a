import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hf_specgen
from hf_specgen.runner import ModelRunner

from ...support.tiny import random_prompts, tiny_model


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_nothing_grows_with_the_square_of_the_prompt_or_holds_all_its_logits(oracle):
    model = tiny_model(vocab_size=1024, max_position_embeddings=8192, num_hidden_layers=2)
    with LargestTensor() as largest:
        oracle.check(model, random_prompts([3000]))
    assert largest.size < 3000 * 260  # a mask has at most 256 rows, and logits for a chunk would be 1,024 × 1,024


@pytest.mark.parametrize("returns_cache", [False, True])
def test_sliding_layers_forget(returns_cache):
    model = tiny_model("mistral")
    options = {"max_new_tokens": 480, "return_dict_in_generate": returns_cache}
    model.generate(**random_prompts(), **options, assistant_model=hf_specgen.load_drafter(model, budget=4))
    assert 0 < ModelRunner.of(model).kept_bytes < 200 * (4 * 2 * 2 * 16 * 4)  # tokens, and the bytes of one
