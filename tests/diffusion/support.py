"""Tiny bidirectional models, and a plain decoder that shares no code with ours."""

from types import SimpleNamespace

import torch
import transformers

MASK, SIZE = 3, 48
_SIZES = {"vocab_size": SIZE, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_OWN = {
    "modernbert": {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "bert": {},
    "roberta": {},
    "convbert": {"embedding_size": 32},
    "albert": {"embedding_size": 16},
}


def masked_model(kind="modernbert"):
    """Its weights are large enough for confidences on both sides of 0.9."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, num_attention_heads=2, **_SIZES, **_TOKENS, **_OWN[kind])
    model = transformers.AutoModelForMaskedLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=0.7 if "embeddings" in name else 0.15)
    return model


class Fixed(torch.nn.Module):
    """Whatever the text, position i has token 10 + i, and less confidence than the position before."""

    def __init__(self, shift=0, **config):
        super().__init__()
        self.shift, self.config = shift, SimpleNamespace(**config)

    def forward(self, ids):
        positions = torch.arange(ids.shape[1]) + self.shift
        logits = torch.nn.functional.one_hot(10 + positions, SIZE) * (4 - 0.05 * positions[:, None])
        return logits.expand(len(ids), -1, -1)


def prompt(seed, length=6):
    return torch.randint(4, SIZE, (1, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def unmask(logits_of, ids, count, block_size=32, policy="threshold", threshold=0.9, tokens_per_step=2):
    """The text and the passes of the policy alone. `logits_of` takes the text and where its block starts."""
    text, passes = torch.cat([ids[0], torch.full((count,), MASK)]), 0
    for start in range(ids.shape[1], len(text), block_size):
        block = text[start : start + block_size]
        while (is_open := block == MASK).any():
            logits, passes = logits_of(text[None], start)[0, start : start + block_size].clone(), passes + 1
            logits[:, MASK] = -torch.inf
            confidence, tokens = logits.softmax(-1).max(-1)
            confidence[~is_open] = -1
            chosen = confidence > (threshold if policy in ("threshold", "local-leap") else 2)
            if policy == "local-leap":
                chosen |= torch.max_pool1d(chosen[None].float(), 9, 1, 4)[0].bool() & (confidence >= 0.75)
            chosen[confidence.argsort(descending=True, stable=True)[: tokens_per_step if policy == "top-k" else 1]] = 1
            block[chosen & is_open] = tokens[chosen & is_open]
    return text[None], passes


def plainly(model):
    return lambda text, _start: model(text).logits
