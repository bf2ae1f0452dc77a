"""`generate --prompts`: answers a file of prompts in continuous batches, and resumes where it was stopped."""

import argparse
import hashlib
import json
import os
import re
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

from huggingface_hub.utils import tqdm

from ..api.batcher import Batcher, Request, config_with
from ..api.loading import load_drafter
from ..hf.chat import chat_tokens, encode
from ..hf.config import token_set
from ..runner import Unsupported
from ..utils.data import Example, read_examples
from ..utils.files import check_writable, write_atomically, writing
from ..verifiers import Verifier
from .options import load_target

FORMAT_VERSION = 1
_DECIDES_TEXT = ("model", "dtype", "quantize", "max_new_tokens", "temperature", "seed", "raw", "verifier")
_LINE_START = b'{"index": 0, "id": "'
Answers = dict[int, dict[str, Any]]  # by the prompt's index


def run(options: argparse.Namespace, settings: dict[str, Any], verifier: Verifier) -> int:
    examples, path = read_examples(options.prompts), options.output
    settled = [[getattr(options, name) for name in _DECIDES_TEXT], [(one.messages, one.text) for one in examples]]
    digest = hashlib.sha256(json.dumps(settled).encode()).hexdigest()[:16]
    if (os.path.exists(path) and not path.is_file()) or not os.path.isdir(path.parent):
        raise OSError(f"Cannot write {str(path)!r}: name a file in a folder that exists.")
    if path.is_file() and os.path.exists(options.prompts) and path.samefile(options.prompts):
        raise ValueError("`--prompts` and `--output` name the same file: change one.")
    check_writable(path, path.parent)
    answers = {} if options.overwrite else _earlier_answers(path, digest)
    if left := {index: one for index, one in enumerate(examples) if index not in answers}:
        if answers:
            print(f"Resuming after {len(answers)} of {len(examples)} answers.", file=sys.stderr)
        _answer(left, answers, digest, options, settings, verifier)
    _write_in_order(path, answers)
    return 0


def _answer(
    examples: dict[int, Example],
    answers: Answers,
    digest: str,
    options: argparse.Namespace,
    settings: dict[str, Any],
    verifier: Verifier,
) -> None:
    model, tokenizer = load_target(options)
    drafter, path = load_drafter(model, options.drafter, **settings), options.output
    try:
        batcher = Batcher(model, drafter, verifier=verifier)
    except Unsupported as obstacle:
        raise ValueError(f"`--prompts` cannot run this model, since {obstacle}.") from None
    sampling = {"do_sample": True, "temperature": options.temperature} if options.temperature else {"do_sample": False}
    config, indices = config_with(model.generation_config, **sampling), {}
    for index, example in examples.items():
        prompt = _prompt(tokenizer, example, options.raw)
        length = batcher.answer_length(prompt, options.max_new_tokens)
        try:
            batcher.check(prompt, length)
        except ValueError as error:
            raise ValueError(f"{example.place}, cannot be answered. {error}") from None
        seed = None if options.seed is None else options.seed + index
        indices[Request(prompt, length, config, seed, arguments={"tokenizer": tokenizer})] = index
    batcher.waiting.extend(indices)
    _write_in_order(path, answers)  # drops a line that a kill has cut short
    ends, start = token_set(model.generation_config.eos_token_id), perf_counter()
    with batcher, tqdm(total=len(answers) + len(indices), initial=len(answers), unit="prompt") as bar:
        while not batcher.is_idle:
            for request in [request for request in batcher.step() if request.is_finished]:
                example = examples[index := indices.pop(request)]
                if request.error is not None:
                    raise ValueError(f"{example.place}, failed ({request.error}). The answers so far are kept.")
                answers[index] = {
                    "index": index,
                    "id": example.identifier,
                    "prompt": example.user_turns[-1],
                    "answer": tokenizer.decode(request.tokens, skip_special_tokens=True),
                    "tokens": len(request.tokens),
                    "finish_reason": "stop" if request.tokens[-1] in ends else "length",
                    "lossless": request.stats.lossless,
                    "format_version": FORMAT_VERSION,
                    "run": digest,
                }
                with writing(path), path.open("a") as file:
                    file.write(json.dumps(answers[index]) + "\n")
                bar.update()
    stats, seconds = drafter.stats, perf_counter() - start
    print(
        f"{stats.tokens} tokens, {stats.tokens / seconds:.1f} tokens/s, {stats.tokens_per_row_pass:.2f} tokens per pass"
        + ("" if stats.lossless else ", lossy"),
        file=sys.stderr,
    )


def _prompt(tokenizer: Any, example: Example, raw: bool) -> list[int]:
    """A conversation is answered after the user's last message."""
    count = max((at + 1 for at, (role, _) in enumerate(example.messages) if role == "user"), default=0)
    if raw or not count:
        return encode(tokenizer, [text for _, text in example.messages[:count]] or example.user_turns, raw)
    return chat_tokens(tokenizer, example, count, is_prompt=True)


def _earlier_answers(path: Path, digest: str) -> Answers:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    if lines and _is_cut_short(lines[-1]):
        lines.pop()
    try:
        records = [json.loads(line) for line in lines if line.strip()]
        is_ours, answers = all(one["run"] == digest for one in records), {int(one["index"]): one for one in records}
    except (ValueError, TypeError, KeyError, RecursionError):
        is_ours = False
    if not is_ours:
        raise FileExistsError(
            f"{str(path)!r} holds something other than answers to these prompts with these settings: "
            "choose another name, or pass `--overwrite`."
        )
    return answers


def _is_cut_short(line: bytes) -> bool:
    """Whether it is the start of one of our lines."""
    start = re.sub(rb"\d+", b"0", line[:40])[: len(_LINE_START)]
    return _LINE_START.startswith(start) and not line.endswith(b"\n") and not _is_json(line)


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _write_in_order(path: Path, answers: Answers) -> None:
    """A link stays a link, and a private file stays private."""
    content = "".join(json.dumps(answers[index]) + "\n" for index in sorted(answers)).encode()
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path.resolve(), content, keeps_mode=True)
