"""The exact distribution of short texts from `generate`, on models with three tokens."""

import itertools
import math
from functools import cache

import torch

from ..support.tiny import tiny_model
from .branches import outcomes

PROMPT = [1, 2, 0]  # the last is the first new token, which is forced because no draft is involved in it


@cache
def pair():
    """A target and a draft model that disagree, each in a way that depends on the text."""
    models = [tiny_model(seed=seed, vocab_size=3, num_hidden_layers=1, tie_word_embeddings=False) for seed in (5, 9)]
    for model, probs in zip(models, ([0.1, 0.6, 0.3], [0.5, 0.3, 0.2]), strict=True):
        model.lm_head.weight.data *= 0.1
        first = model(torch.tensor([PROMPT])).logits[0, -1].detach()
        model.lm_head.bias = torch.nn.Parameter(torch.tensor(probs).log() - first)  # on which every mistake shows
    return models


@cache
def next_probs(model, text):
    return model(torch.tensor([[*PROMPT, *text]])).logits[0, -1].detach().double().softmax(dim=-1)


def written(length, rows=1, **arguments):
    ids = torch.tensor([PROMPT[:-1]] * rows)
    options = {"do_sample": True, "max_new_tokens": length + 1, "begin_suppress_tokens": [1, 2], **arguments}
    return [
        tuple(row[len(PROMPT) :]) for row in pair()[0].generate(ids, attention_mask=ids * 0 + 1, **options).tolist()
    ]


def all_texts(length, **arguments):
    return outcomes(lambda: written(length, **arguments)[0])


def chances(length, probs_after):
    return {
        text: math.prod(probs_after(text[:place])[token].item() for place, token in enumerate(text))
        for text in itertools.product(range(3), repeat=length)
    }


def distance(found, expected):
    return sum(abs(found[text] - chance) for text, chance in expected.items()) / 2
