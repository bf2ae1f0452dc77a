"""The model writes its own training text. Given only the opening of a user's turn, a chat model invents a prompt."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from ..api.batcher import Batcher, Request, config_with
from ..api.loading import load_drafter
from ..core.top_k import largest
from ..hf.chat import encode, through_end
from ..hf.config import token_set
from ..runner import Unsupported
from .texts import Text
from .topics import draw_follow_up, draw_opening

PROMPT_TOKENS, LONG_PROMPT_TOKENS = 40, 72
ANSWER_TEMPERATURE = 0.7
SAMPLED_EVERY = 4  # one in so many answers is sampled, and the others are greedy
MOST_RUNNING = 256
_MARK = "hfspecgenmark"


class Writer:
    """It draws from PyTorch's global generator."""

    def __init__(self, model: Any, tokenizer: Any, answer_tokens: int, max_length: int) -> None:
        self._model, self._tokenizer = model, tokenizer
        self._answer_tokens, self._max_length = answer_tokens, max_length
        self._kernels = load_drafter(model, budget=1, prepack=True)  # in so large a batch, drafts would not pay
        self._ends = token_set(tokenizer.eos_token_id) | token_set(model.generation_config.eos_token_id)

    def texts(self, count: int) -> list[Text]:
        """A quarter of them are tasks on the answers of the others."""
        chance, tokenizer = random.Random(int(torch.randint(2**62, ()))), self._tokenizer
        kinds, openings = zip(*(draw_opening(chance) for _ in range(count - count // 4)), strict=True)
        starts = [self._start_of_turn(opening) for opening in openings]
        lengths = [LONG_PROMPT_TOKENS if kind in ("maths", "code") else PROMPT_TOKENS for kind in kinds]
        rests = self._generate(starts, lengths, [_TopKSampler(1.0, 200)] * len(starts))
        prompts = [(opening + self._decoded(rest)).strip() for opening, rest in zip(openings, rests, strict=True)]
        texts = self.answered([self._prompt(prompt) for prompt in prompts])
        answers = [tokenizer.decode(one.tokens[one.prompt_length :], skip_special_tokens=True) for one in texts]
        written = list(zip(kinds, prompts, answers, strict=True))
        texts += self.answered([self._prompt(draw_follow_up(chance, written)) for _ in range(count // 4)])
        return chance.sample(texts, len(texts))

    def answered(self, prompts: list[list[int]]) -> list[Text]:
        sampler = _TopKSampler(ANSWER_TEMPERATURE, 50)
        samplers = [None if (index + 1) % SAMPLED_EVERY else sampler for index in range(len(prompts))]
        answers = self._generate(prompts, [self._answer_tokens] * len(prompts), samplers)
        return [Text(prompt + answer, len(prompt)) for prompt, answer in zip(prompts, answers, strict=True)]

    def _start_of_turn(self, opening: str) -> list[int]:
        tokenizer, before = self._tokenizer, ""
        if tokenizer.chat_template:
            before = tokenizer.apply_chat_template([{"role": "user", "content": _MARK}], tokenize=False)
        return self._clipped(tokenizer.encode(before.partition(_MARK)[0] + opening, add_special_tokens=not before))

    def _prompt(self, text: str) -> list[int]:
        return self._clipped(encode(self._tokenizer, [text]) if text or self._tokenizer.chat_template else [])

    def _clipped(self, tokens: list[int]) -> list[int]:
        """There is always a token to go on from, and room for an answer."""
        start = next((one for one in (self._tokenizer.bos_token_id, *self._ends) if one is not None), 0)
        return tokens[-(self._max_length * 3 // 4) :] or [start]

    def _decoded(self, tokens: list[int]) -> str:
        """Decoded after another token, because SentencePiece drops a leading space."""
        anchor = self._tokenizer.encode("a", add_special_tokens=False)
        before, whole = self._tokenizer.batch_decode([anchor, anchor + tokens], skip_special_tokens=True)
        return whole[len(before) :]

    def _generate(self, rows: list[list[int]], lengths: list[int], samplers: Sequence[Any]) -> list[list[int]]:
        config = GenerationConfig(eos_token_id=sorted(self._ends) or None, pad_token_id=0, do_sample=False)
        requests = [
            Request(row, min(length, self._max_length - len(row)), config, arguments=_sampling_with(sampler))
            for row, length, sampler in zip(rows, lengths, samplers, strict=True)
        ]
        try:
            with Batcher(self._model, self._kernels, most_running=MOST_RUNNING) as batcher:
                batcher.waiting.extend(requests)
                while not batcher.is_idle:
                    batcher.step()
        except Unsupported:
            return [self._generate_plainly(request) for request in requests]
        if errors := [request.error for request in requests if request.error is not None]:
            raise errors[0]
        return [through_end(request.tokens, self._ends) for request in requests]

    def _generate_plainly(self, request: Request) -> list[int]:
        ids = torch.tensor([request.prompt], device=self._model.device)
        config = config_with(request.config, max_new_tokens=request.max_new_tokens)
        arguments = {"attention_mask": torch.ones_like(ids), "assistant_model": False, **request.arguments}
        output = self._model.generate(ids, config, **arguments)
        return output[0, ids.shape[1] :].tolist()


@dataclass(frozen=True)
class _TopKSampler(LogitsProcessor):
    """Samples a token and bans all others. `do_sample` would draw noise for the whole vocabulary, which is slow."""

    temperature: float
    top_k: int

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        values, tokens = largest(scores, self.top_k)
        drawn = torch.multinomial((values / self.temperature).softmax(dim=-1), 1)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens.gather(1, drawn), 0.0)


def _sampling_with(sampler: _TopKSampler | None) -> dict[str, Any]:
    return {} if sampler is None else {"logits_processor": LogitsProcessorList([sampler])}
