"""What a visitor may ask for. Each refusal names the cause and the remedy."""

from dataclasses import dataclass
from typing import Any

MOST_CHARACTERS, MOST_PROMPT_TOKENS = 1000, 400
FEWEST_NEW_TOKENS, MOST_NEW_TOKENS = 8, 128
HIGHEST_TEMPERATURE = 1.5
MOST_WAITING = 8
BUDGETS = {"Automatic": None, "4": 4, "8": 8, "16": 16, "32": 32}


class Refused(Exception):
    """Its message is for the visitor."""


@dataclass(frozen=True)
class Settings:
    method: str
    budget: int | None
    temperature: float
    max_new_tokens: int


def checked_settings(method: str, budget: Any, temperature: Any, max_new_tokens: Any) -> Settings:
    """The field beside a slider can be empty or out of range."""
    if budget not in BUDGETS:
        raise Refused("Pick one of the listed values for “Most tokens in a round”.")
    temperature = _number("Temperature", temperature, 0, HIGHEST_TEMPERATURE)
    max_new_tokens = _number("New tokens", max_new_tokens, FEWEST_NEW_TOKENS, MOST_NEW_TOKENS)
    return Settings(method, BUDGETS[budget], float(temperature), int(max_new_tokens))


def _number(name: str, value: Any, lowest: float, highest: float) -> float:
    if not (isinstance(value, int | float) and lowest <= value <= highest):
        raise Refused(f"Set “{name}” to a number from {lowest} to {highest}.")
    return value


def checked_prompt(prompt: str | None, tokenizer: Any) -> list[int]:
    """The tokens of the prompt as a chat."""
    if not prompt or not prompt.strip():
        raise Refused("The prompt is empty: type a question, or pick an example.")
    if len(prompt) > MOST_CHARACTERS:
        raise Refused(f"The prompt has {len(prompt):,} characters: shorten it to {MOST_CHARACTERS:,}.")
    # Half an emoji can be pasted, and the tokenizer would raise on it.
    messages = [{"role": "user", "content": prompt.encode(errors="replace").decode()}]
    tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    if len(tokens) > MOST_PROMPT_TOKENS:
        raise Refused(
            f"The prompt takes {len(tokens):,} tokens: shorten it to {MOST_PROMPT_TOKENS}. "
            "An emoji or a character outside the Latin alphabet can take several."
        )
    return tokens
