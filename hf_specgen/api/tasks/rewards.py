"""Reward functions, which score an answer."""

import math
import re
import runpy
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any

Reward = Callable[[str, str], float]  # takes the model's text and the reference answer
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def exact(text: str, answer: str) -> float:
    """If the answer is a number, the text's last number must equal it. Otherwise the words must be the same."""
    answer = answer.rpartition("####")[2].strip()  # GSM8K's mark for the final answer
    if _NUMBER.fullmatch(number := answer.lstrip("$€£").rstrip("%.")):
        found = _NUMBER.findall(text)
        return float(bool(found) and Decimal(found[-1].replace(",", "")) == Decimal(number.replace(",", "")))
    return float((_words(text) or text.strip()) == (_words(answer) or answer))


def rouge(text: str, answer: str) -> float:
    """ROUGE-2's F1, without stemming."""
    written, wanted = (Counter(pairwise(_words(one))) for one in (text, answer))
    return 2 * (written & wanted).total() / max(written.total() + wanted.total(), 1)


_BUILT_IN: dict[str, Reward] = {"exact": exact, "rouge": rouge}


def resolve_reward(choice: Any) -> Reward:
    """The reward function for a built-in name, a callable, or `FILE.py:FUNCTION`."""
    if isinstance(choice, str) and choice in _BUILT_IN:
        return _BUILT_IN[choice]
    function = _function_in_file(choice) if isinstance(choice, str) else choice
    if not callable(function):
        raise TypeError(f"`reward` must be 'exact', 'rouge' or a function, not a {type(choice).__name__}.")

    def checked(text: str, answer: str) -> float:
        value = function(text, answer)
        value = value.item() if hasattr(value, "item") else value
        if not isinstance(value, Real) or not math.isfinite(value):
            raise ValueError(f"The reward function returned {value!r}: make it return a finite number for every text.")
        return float(value)

    return checked


def needs_answers(reward: Reward | None) -> bool:
    return reward in _BUILT_IN.values()


def reward_name(choice: Any) -> str:
    """A name for reports, without parent folders, which could reveal a user name."""
    return Path(choice).name if isinstance(choice, str) else f"FILE.py:{getattr(choice, '__name__', 'reward')}"


def _function_in_file(choice: str) -> Any:
    file, _, name = choice.rpartition(":")
    if not file.endswith(".py"):
        raise ValueError(f"`reward` must be 'exact', 'rouge' or FILE.py:FUNCTION, not {choice!r}.")
    if not (path := Path(file).expanduser()).is_file():
        raise FileNotFoundError(f"There is no file {file!r} for the reward: check the path.")
    if not callable(function := runpy.run_path(str(path)).get(name)):
        raise ValueError(f"{file!r} has no function {name!r}: define `{name or 'reward'}(text, answer)` there.")
    return function


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
