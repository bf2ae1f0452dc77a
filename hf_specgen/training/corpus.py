"""The training texts: the user's data, plus any prompts and answers that the model has to generate (and caches)."""

import hashlib
import json
import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import Any

import torch

from ..checkpoints import TargetIdentity
from ..hf.chat import chat_tokens
from ..hf.config import position_limit
from ..utils.data import Example
from ..utils.disk_cache import cache_folder
from ..utils.files import write_atomically
from .job import Job
from .shards import Shard, checksum, read_shard, shards, write_shard
from .writer import Writer

logger = logging.getLogger(__name__)
BATCH = 32
LONGEST_TEXT = 1024
WRITING_TIME = 0.4
_CACHE_VERSION = 1
_TEXTS, _WRITTEN = "texts.safetensors", "written"


@dataclass(frozen=True)
class Text:
    tokens: list[int]
    prompt_length: int  # equal to len(tokens) if the text has no answer yet


@dataclass(frozen=True)
class Corpus:
    training: list[Text]
    held_out: list[Text]
    shared_prefix: int  # the length of the prefix that all texts share, such as a system prompt, which training skips

    @classmethod
    def of(cls, texts: list[Text]) -> "Corpus":
        """Splits off the held-out texts.

        Texts with the same prompt stay in the same split, because otherwise the held-out figures would be too
        optimistic.
        """
        columns = zip(*(text.tokens[:-1] for text in texts), strict=False)
        shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
        texts = [Text(one.tokens, min(max(one.prompt_length, shared + 1), len(one.tokens) - 1)) for one in texts]
        prompts = list(dict.fromkeys(_prompt(text) for text in texts))
        if len(prompts) < 2:
            raise ValueError("Training needs at least two different texts, one to hold out: give more data.")
        held = set(prompts[: min(max(len(prompts) // 10, 1), 24)])
        return cls(
            [text for text in texts if _prompt(text) not in held],
            [text for text in texts if _prompt(text) in held],
            max(0, shared - 1),
        )


def weights_digest(model: Any) -> str:
    """A hash of a sample of the weights, which distinguishes a model from its fine-tunes without reading all of it."""
    digest = hashlib.sha256(TargetIdentity.shape_of(model).encode())
    for weight in model.parameters():
        sample = weight.detach().flatten()[:: max(1, weight.numel() // 61)]
        digest.update(sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()


def gather_texts(job: Job, examples: Sequence[Example] | None) -> list[Text]:
    """The texts for this run.

    They are saved in the checkpoint, because a resumed run has a new time limit and would otherwise gather different
    texts.
    """
    kept = job.checkpoint.folder / _TEXTS
    if (shard := job.on_main(lambda: read_shard(kept))) is not None:
        return _unpacked(shard)
    texts = _written(job, None, job.tokens) if examples is None else _completed(job, examples)
    job.on_main(lambda: _keep(job, _packed(texts)))
    return texts


def _keep(job: Job, texts: Shard) -> None:
    """Saves the texts. If they replace a damaged copy, the work done so far is kept only if they are the same texts."""
    folder = job.checkpoint.folder
    if not (mark := folder / f"texts-{checksum(texts):08x}").exists():
        if job.checkpoint.trainer_state.exists():
            logger.warning("%s is missing or damaged, so training starts again from its first step.", folder / _TEXTS)
        job.checkpoint.clear(_WRITTEN)
        write_atomically(mark, b"")
    write_shard(folder / _TEXTS, texts)


def _completed(job: Job, examples: Sequence[Example]) -> list[Text]:
    whole: list[Text] = []
    prompts: list[list[int]] = []
    room = job.tokens
    for example in random.Random(job.seed).sample(examples, len(examples)):
        text = _tokenized(job, example)
        if not text.prompt_length:  # a text of one token has no next token to learn
            continue
        if text.prompt_length == len(text.tokens):
            prompts.append(text.tokens)
        else:
            whole.append(text)
        if (room := room - len(text.tokens)) <= 0 and len(whole) + len(prompts) > 1:
            break
    wanted = job.tokens - sum(len(text.tokens) for text in whole)
    texts = whole + (_written(job, prompts, wanted) if prompts else [])
    return random.Random(job.seed).sample(texts, len(texts))


def _written(job: Job, prompts: list[list[int]] | None, wanted: int) -> list[Text]:
    writer = cache(lambda: Writer(job.model, job.tokenizer))

    def write(index: int) -> Shard:
        with job.seeded(0, index):
            rows = writer().prompts(BATCH) if prompts is None else prompts[index * BATCH : (index + 1) * BATCH]
            answers = writer().answers(rows)
        return _packed([Text(row + answer, len(row)) for row, answer in zip(rows, answers, strict=True)])

    vocabulary = sorted(job.tokenizer.get_vocab().items())
    key = [_CACHE_VERSION, weights_digest(job.model), job.tokenizer.chat_template, vocabulary, job.seed, prompts]
    folder = cache_folder() / f"text-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:24]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / "model.txt", job.model.name_or_path)
    except OSError:  # the cache folder is not writable, so keep the text for this run only
        folder = job.checkpoint.folder / _WRITTEN
    texts: list[Text] = []
    with job.bar("Writing text", max(wanted, 1), "token") as bar:
        for shard in shards(job, folder, write, None if prompts is None else -(-len(prompts) // BATCH), WRITING_TIME):
            texts += _unpacked(shard)
            bar.update(min(len(shard["tokens"]), max(wanted, 1)))
            if (wanted := wanted - len(shard["tokens"])) <= 0:
                break
    return texts


def _tokenized(job: Job, example: Example) -> Text:
    longest = min(LONGEST_TEXT, position_limit(job.model))
    if example.text:
        tokens = job.tokenizer.encode(example.text, verbose=False)[:longest]
        return Text(tokens, min(len(tokens) // 2, 64))
    roles = [role for role, _ in example.messages]
    prompt = chat_tokens(job.tokenizer, example, roles.index("user") + 1, is_prompt=True)
    if "assistant" not in roles[roles.index("user") :]:
        return Text(prompt[-(longest * 3 // 4) :], min(len(prompt), longest * 3 // 4))
    tokens = chat_tokens(job.tokenizer, example, len(roles), is_prompt=False)[:longest]
    return Text(tokens, min(len(prompt), len(tokens) - 1))


def _prompt(text: Text) -> tuple[int, ...]:
    return tuple(text.tokens[: text.prompt_length])


def _packed(texts: list[Text]) -> Shard:
    return {
        "tokens": torch.tensor([token for text in texts for token in text.tokens], dtype=torch.int32),
        "lengths": torch.tensor([[len(text.tokens), text.prompt_length] for text in texts]).reshape(-1, 2),
    }


def _unpacked(shard: Shard) -> list[Text]:
    lengths, prompt_lengths = shard["lengths"].T.tolist()
    rows = shard["tokens"].split(lengths)
    return [Text(row.tolist(), length) for row, length in zip(rows, prompt_lengths, strict=True)]
