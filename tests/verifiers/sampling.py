"""Many short texts from `generate`, and their exact distribution."""

import itertools
from collections import Counter

import scipy.stats
import torch

from ..support.tiny import shared_model

TOKENS, PROMPT = 3, [1, 2]


def pair():
    """A target and a draft model with three tokens, which disagree but are both unsure."""
    options = {"vocab_size": TOKENS, "num_hidden_layers": 1, "tie_word_embeddings": False}
    return shared_model("llama", seed=5, **options), shared_model("llama", seed=9, **options)


def next_probs(model, text, temperature):
    return (model(torch.tensor([[*PROMPT, *text]])).logits[0, -1].detach().double() / temperature).softmax(dim=-1)


def sampled(model, length, rows, **arguments):
    torch.manual_seed(0)
    ids = torch.tensor([PROMPT] * rows)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=True, max_new_tokens=length, **arguments
    )
    return Counter(map(tuple, output[:, len(PROMPT) :].tolist()))


def fit(counts, probs_after):
    """The p-value of these texts, if each token follows `probs_after` the earlier ones."""
    chances = {(): 1.0}
    for _ in next(iter(counts)):
        chances = {
            (*text, token): chance * one
            for text, chance in chances.items()
            for token, one in enumerate(probs_after(text).tolist())
        }
    if any(chances[text] == 0 for text in counts):
        return 0.0
    expected = {text: chance * counts.total() for text, chance in chances.items() if chance}
    rare = [text for text in expected if expected[text] < 5]
    cells = [*([text] for text in itertools.filterfalse(rare.__contains__, expected)), *([rare] if rare else [])]
    seen, due = ([sum(table[text] for text in cell) for cell in cells] for table in (counts, expected))
    return scipy.stats.chisquare(seen, due, sum_check=False).pvalue
