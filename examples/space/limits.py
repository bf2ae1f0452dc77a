"""What a visitor may ask for. Each refusal names the cause and the remedy."""

from dataclasses import dataclass, replace
from typing import Any

MOST_CHARACTERS, MOST_PROMPT_TOKENS = 1000, 400
FEWEST_NEW_TOKENS, MOST_NEW_TOKENS = 8, 128
HIGHEST_TEMPERATURE = 1.5
MOST_FILE_TOKENS, MOST_CHANGE_CHARACTERS, MOST_ADDED_TOKENS = 256, 200, 48
ASK, EDIT = "Ask", "Edit a file"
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
    prediction: str | None = None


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
    tokens = _as_chat(prompt, tokenizer)
    if len(tokens) > MOST_PROMPT_TOKENS:
        raise Refused(
            f"The prompt takes {len(tokens):,} tokens: shorten it to {MOST_PROMPT_TOKENS}. "
            "An emoji or a character outside the Latin alphabet can take several."
        )
    return tokens


def checked_edit(
    file: str | None, change: str | None, settings: Settings, tokenizer: Any
) -> tuple[list[int], Settings]:
    """The prompt's tokens, and settings with the file as the prediction and with room for all of it."""
    if not file or not file.strip():
        raise Refused("The file is empty: paste one.")
    if not change or not change.strip():
        raise Refused("The change is empty: say what should be different.")
    for name, text, most in (("file", file, MOST_CHARACTERS), ("change", change, MOST_CHANGE_CHARACTERS)):
        if len(text) > most:
            raise Refused(f"The {name} has {len(text):,} characters: shorten it to {most:,}.")
    if (count := len(tokenizer.encode(_whole(file)))) > MOST_FILE_TOKENS:
        raise Refused(f"The file takes {count:,} tokens: shorten it to {MOST_FILE_TOKENS}.")
    prompt = f"```\n{file.rstrip()}\n```\n\n{change.strip()} Reply with the whole file."
    length = max(count + MOST_ADDED_TOKENS, MOST_NEW_TOKENS)
    return _as_chat(prompt, tokenizer), replace(settings, max_new_tokens=length, prediction=file)


def _as_chat(prompt: str, tokenizer: Any) -> list[int]:
    messages = [{"role": "user", "content": _whole(prompt)}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def _whole(text: str) -> str:
    """Half an emoji can be pasted, and the tokenizer would raise on it."""
    return text.encode(errors="replace").decode()
