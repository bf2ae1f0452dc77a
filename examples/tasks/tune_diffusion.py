"""Tunes a masked language model into a diffusion model that works through the word problems.

python examples/tasks/tune_diffusion.py FOLDER [--small] [--minutes 10]
hf-specgen generate-diffusion --model FOLDER --max-new-tokens 32 "Ada has 12 eggs and finds 7 more. How many ..."

It learns as LLaDA does (arXiv 2502.09992): a random share of each answer is masked, and the model fills it in.
"""

import argparse
import random
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any

import tokenizers
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from word_problems import FILES, draw, problems_by_file

ANSWER_TOKENS = 32  # end tokens fill what an answer leaves over
# Each sentence has wordings of different lengths, so that later positions depend on earlier ones, as in real text.
FACTS = {
    "+": ["There are {a} at first, and {b} more come.", "We start from {a} and add {b}.", "{b} join the first {a}."],
    "-": ["There are {a} at first, and {b} go.", "We start from {a} and take {b} away.", "{b} of the {a} are gone."],
    "*": ["There are {a} groups, and each holds {b}.", "We take {a} times {b}.", "{b} are in each of {a} groups."],
}
SUMS = ["That makes {a} {sign} {b} = {c}.", "Now {a} {sign} {b} = {c}.", "If we work it out, {a} {sign} {b} = {c}."]
ENDINGS = ["The answer is {c}.", "So we get {c} in the end.", "It is {c}."]


def worked_problems(rng: random.Random) -> Iterator[tuple[str, str]]:
    """Endless questions, none of them held out, with an answer in three sentences."""
    held_out = dict(problems_by_file()["held_out"])
    while True:
        question, c = draw(FILES["training"][1], rng)
        if question not in held_out:
            a, b = map(int, re.findall(r"\d+", question))
            sign = "*" if "each" in question else "+" if c > a else "-"
            answer = " ".join(rng.choice(wordings) for wordings in (FACTS[sign], SUMS, ENDINGS))
            yield question, answer.format(a=a, b=b, c=c, sign=sign)


def small_model(texts: list[str]) -> tuple[Any, Any]:
    """A new ModernBERT of under a million parameters, with one token for each word."""
    special = {"pad_token": "[PAD]", "unk_token": "[UNK]", "mask_token": "[MASK]", "eos_token": "[SEP]"}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train_from_iterator(texts, tokenizers.trainers.WordLevelTrainer(special_tokens=[*special.values()]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    ids = {"pad_token_id": 0, "eos_token_id": 3, "bos_token_id": None, "cls_token_id": None, "sep_token_id": None}
    config = transformers.ModernBertConfig(vocab_size=len(tokenizer), **sizes, **ids)
    return transformers.ModernBertForMaskedLM(config), tokenizer


def masked_batch(problems: list[tuple[str, str]], tokenizer: Any, end: int) -> dict[str, torch.Tensor]:
    rows, labels = [], []
    for question, text in problems:
        prompt = torch.tensor(tokenizer.encode(question))
        answer = torch.tensor(
            (tokenizer.encode(text, add_special_tokens=False) + [end] * ANSWER_TOKENS)[:ANSWER_TOKENS]
        )
        hidden = torch.randperm(ANSWER_TOKENS) <= torch.randint(ANSWER_TOKENS, ())
        rows.append(torch.cat([prompt, answer.masked_fill(hidden, tokenizer.mask_token_id)]))
        labels.append(torch.cat([torch.full_like(prompt, -100), answer.masked_fill(~hidden, -100)]))
    ids = pad_sequence(rows, batch_first=True, padding_value=tokenizer.pad_token_id)
    wanted = pad_sequence(labels, batch_first=True, padding_value=-100)
    return {"input_ids": ids, "attention_mask": ids != tokenizer.pad_token_id, "labels": wanted}


def main() -> None:
    parser = argparse.ArgumentParser(description="Tune ModernBERT-base into a diffusion model for word problems.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true", help="train a small model instead, which learns sooner")
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists: choose another folder.")
    torch.manual_seed(0)
    problems = worked_problems(random.Random(1))
    if options.small:
        model, tokenizer = small_model([" ".join(pair) for pair in islice(problems, 20_000)])
    else:
        model = transformers.AutoModelForMaskedLM.from_pretrained("answerdotai/ModernBERT-base")
        tokenizer = transformers.AutoTokenizer.from_pretrained("answerdotai/ModernBERT-base")
        model.get_input_embeddings().requires_grad_(False)
    batch_size, peak_rate = (16, 2e-3) if options.small else (6, 1e-4)
    model.sparse_prediction = True  # the output head runs only for masked positions
    model.train().to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    start, step, reported = monotonic(), 0, -1
    while (progress := (monotonic() - start) / (60 * options.minutes)) < 1:
        optimizer.param_groups[0]["lr"] = peak_rate * min(progress / 0.05, 1, (1 - progress) / 0.4)
        batch = masked_batch(list(islice(problems, batch_size)), tokenizer, model.config.eos_token_id)
        loss = model(**{name: values.to(model.device) for name, values in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if reported < (reported := int(progress * 20)):
            print(f"{progress:4.0%}: step {step}, loss {loss.item():.3f}", flush=True)
    model.save_pretrained(options.folder)
    tokenizer.save_pretrained(options.folder)


if __name__ == "__main__":
    main()
