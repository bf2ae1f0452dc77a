"""Makes a random model write a given answer, through a processor that drafts cannot see."""

import torch

from .tiny import shared_model

SIZE = 2000  # tokens, so that random texts have few repeats


def wide_model():
    return shared_model("llama", num_hidden_layers=1, vocab_size=SIZE, max_position_embeddings=4096)


def random_text(length, seed=0):
    return torch.randint(4, SIZE, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def writing(answer, drafter, prompt=(5, 6, 7), **options):
    def force(ids, scores):
        return torch.zeros_like(scores).index_fill(1, torch.tensor(answer[ids.shape[1] - len(prompt)]), 1.0)

    output = wide_model().generate(
        torch.tensor([prompt]),
        logits_processor=[force],
        max_new_tokens=len(answer),
        assistant_model=drafter,
        return_dict_in_generate=True,
        **options,
    )
    assert output.sequences[0, len(prompt) :].tolist() == answer
    return output.speculation
