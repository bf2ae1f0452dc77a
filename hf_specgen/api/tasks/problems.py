"""From users' examples to prompts with reference answers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...hf.chat import chat_tokens
from ...hf.config import position_limit
from ...utils.data import Example
from .rewards import Reward, needs_answers


class Problem(NamedTuple):
    prompt: list[int]
    answer: str = ""


def read_problems(model: Any, tokenizer: Any, examples: Sequence[Example], reward: Reward | None) -> list[Problem]:
    """One problem for each example. Its prompt is the conversation up to and including the last user message."""
    problems = []
    for example in examples:
        count = max((place + 1 for place, (role, _) in enumerate(example.messages) if role == "user"), default=0)
        # The answer is the assistant's last message, because tool calls may come before it.
        answer = next((text for role, text in reversed(example.messages[count:]) if role == "assistant"), "")
        if not answer and needs_answers(reward):
            raise ValueError(f"{example.place}, has no answer for the reward to compare with: add an 'answer' field.")
        prompt = chat_tokens(tokenizer, example, count, is_prompt=True) if count else tokenizer.encode(example.text)
        if not model.config.is_encoder_decoder and len(prompt) >= position_limit(model):
            raise ValueError(f"{example.place}, has {len(prompt)} tokens, too many for this model: shorten it.")
        problems.append(Problem(prompt, answer))
    return problems
