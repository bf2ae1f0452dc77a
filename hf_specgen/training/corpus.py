"""The training texts: the user's data, plus any prompts and answers that the model has to generate (and caches)."""

import hashlib
import json
import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ..checkpoints import TargetIdentity
from ..hf.chat import chat_tokens
from ..runner.prefix_cache import shared_length
from ..utils.data import Example
from ..utils.disk_cache import cache_folder
from ..utils.files import write_atomically
from .job import Job
from .shards import Shard, checksum, read_shard, shards, write_shard
from .texts import Text, Texts
from .writer import Writer

logger = logging.getLogger(__name__)
# Texts in a shard. Large ones are written fastest, but a short run needs only a small one, so they grow.
FIRST_SHARD, SHARD_GROWTH, LARGEST_SHARD = 32, 1.5, 512
WRITING_TIME = 0.4
_CACHE_VERSION = 2
_TEXTS, _WRITTEN = "texts.safetensors", "written"


@dataclass(frozen=True)
class Corpus:
    training: Texts
    held_out: Texts
    shared_prefix: int  # the length of the prefix that all texts share, such as a system prompt, which training skips

    @classmethod
    def of(cls, texts: Texts) -> "Corpus":
        """Splits off the held-out texts.

        Texts with the same prompt stay in the same split, because otherwise the held-out figures would be too
        optimistic.
        """
        prefix = np.array(texts[0].tokens if texts else [])
        for text in texts:
            prefix = prefix[: shared_length(prefix, np.array(text.tokens[:-1]))]
        spans = texts.spans.clone()
        spans[:, 2] = spans[:, 2].clamp(min=len(prefix) + 1).minimum(spans[:, 1] - 1)
        texts = Texts(texts.tokens, spans)
        prompts = [hash(tuple(text.tokens[: text.prompt_length])) for text in texts]
        if len(distinct := list(dict.fromkeys(prompts))) < 2:
            raise ValueError("Training needs at least two different texts, one to hold out: give more data.")
        held = distinct[: min(max(len(distinct) // 10, 1), max(len(distinct) // 100, 24), 1000)]
        is_held = torch.isin(torch.tensor(prompts), torch.tensor(held))
        return cls(texts.select(~is_held), texts.select(is_held), max(0, len(prefix) - 1))

    def answer_counts(self, size: int) -> Tensor:
        """How often each token of a vocabulary of this size occurs in the training answers."""
        counts = torch.zeros(size, dtype=torch.long)
        for text in self.training:
            counts.index_put_((torch.tensor(text.tokens[text.prompt_length :]),), torch.tensor(1), accumulate=True)
        return counts


def weights_digest(model: Any) -> str:
    """A hash of a sample of the weights, which distinguishes a model from its fine-tunes without reading all of it."""
    digest = hashlib.sha256(TargetIdentity.shape_of(model).encode())
    for weight in model.parameters():
        sample = weight.detach().flatten()[:: max(1, weight.numel() // 61)]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()


def gather_texts(job: Job, examples: Sequence[Example] | None) -> Texts:
    """The texts for this run.

    They are saved in the checkpoint, because a resumed run has a new time limit and would otherwise gather different
    texts.
    """
    kept = job.checkpoint.folder / _TEXTS
    cause = "the time for writing text ran out: raise `minutes`"
    if job.on_main(lambda: read_shard(kept) is not None) and (shard := read_shard(kept)) is not None:
        texts, cause = Texts.from_shard(shard), "a resumed run keeps its first text: start one in a new folder"
    else:
        texts = Texts.of(_written(job, None, job.tokens)) if examples is None else _completed(job, examples)
        job.on_main(lambda: _keep(job, texts.shard()))
        if examples is not None and job.seconds_until(WRITING_TIME) > 0:
            cause = "the data gives no more: add some"
    if texts.token_count < job.tokens / 2 and job.accelerator.is_main_process:
        logger.warning(
            "Training has only %s tokens of text, of the %s asked for, since %s, or expect a weaker result.",
            f"{texts.token_count:,}",
            f"{job.tokens:,}",
            cause,
        )
    return texts


def _keep(job: Job, texts: Shard) -> None:
    """Saves the texts. If they replace a damaged copy, the work done so far is kept only if they are the same texts."""
    folder = job.checkpoint.folder
    if not (mark := folder / f"texts-{checksum(texts):08x}").exists():
        if job.checkpoint.has_trained:
            logger.warning("%s is missing or damaged, so training starts again from its first step.", folder / _TEXTS)
        job.checkpoint.clear(_WRITTEN)
        write_atomically(mark, b"")
    write_shard(folder / _TEXTS, texts)


def _completed(job: Job, examples: Sequence[Example]) -> Texts:
    tokenized = (_tokenized(job, one) for one in random.Random(job.seed).sample(examples, len(examples)))
    # A text of one token has no next token to learn.
    given = Texts.of(_up_to(job.tokens, (text for text in tokenized if text.prompt_length)))
    is_prompt = given.spans[:, 1] == given.spans[:, 2]
    whole, prompts = given.select(~is_prompt), given.select(is_prompt)
    texts = Texts.of(chain(whole, _written(job, prompts, job.tokens - whole.token_count) if prompts else []))
    return texts.select(random.Random(job.seed).sample(range(len(texts)), len(texts)))


def _up_to(tokens: int, texts: Iterable[Text], least: int = 2) -> Iterator[Text]:
    for number, text in enumerate(texts, start=1):
        yield text
        if (tokens := tokens - len(text.tokens)) <= 0 and number >= least:
            return


def _written(job: Job, prompts: Texts | None, wanted: int) -> Iterator[Text]:
    writer = cache(lambda: Writer(job.model, job.tokenizer, job.answer_tokens, job.max_length))
    starts = [0]
    while prompts is not None and starts[-1] < len(prompts):
        starts.append(starts[-1] + _shard_size(len(starts) - 1))

    def write(index: int) -> Shard:
        with job.seeded(0, index):
            if prompts is None:
                return Texts.of(writer().texts(_shard_size(index))).shard()
            return Texts.of(
                writer().answered([one.tokens for one in prompts[starts[index] : starts[index + 1]]])
            ).shard()

    found = shards(job, _folder_for(job, prompts), write, None if prompts is None else len(starts) - 1, WRITING_TIME)
    with job.bar("Writing text", max(wanted, 1), "token") as bar:
        for text in _up_to(wanted, chain.from_iterable(map(Texts.from_shard, found)), least=FIRST_SHARD):
            bar.advance(len(text.tokens))
            yield text


def _shard_size(index: int) -> int:
    return int(min(FIRST_SHARD * SHARD_GROWTH ** min(index, 32), LARGEST_SHARD))


def _folder_for(job: Job, prompts: Texts | None) -> Path:
    tokenizer, given = job.tokenizer, prompts and hashlib.sha256(safetensors.torch.save(prompts.shard())).hexdigest()
    key = [_CACHE_VERSION, weights_digest(job.model), tokenizer.chat_template, sorted(tokenizer.get_vocab().items())]
    key += [job.seed, job.answer_tokens, job.max_length, given]
    folder = cache_folder() / f"text-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "model.txt", job.model.name_or_path)
    except OSError:  # the cache folder is not writable, so keep the text for this run only
        return job.checkpoint.folder / _WRITTEN
    return folder


def _tokenized(job: Job, example: Example) -> Text:
    longest = job.max_length
    if example.text:
        tokens = job.tokenizer.encode(example.text, verbose=False)[:longest]
        return Text(tokens, min(len(tokens) // 2, 64))
    roles = [role for role, _ in example.messages]
    prompt = chat_tokens(job.tokenizer, example, roles.index("user") + 1, is_prompt=True)
    if "assistant" not in roles[roles.index("user") :]:
        return Text(prompt[-(longest * 3 // 4) :], min(len(prompt), longest * 3 // 4))
    tokens = chat_tokens(job.tokenizer, example, len(roles), is_prompt=False)
    # Only answers are learned, so a long prompt loses its start to leave them room.
    start = max(min(len(tokens) - longest, len(prompt) - longest * 3 // 4), 0)
    tokens = tokens[start : start + longest]
    return Text(tokens, min(len(prompt) - start, len(tokens) - 1))
