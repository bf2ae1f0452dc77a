"""What a click on Compare does. It yields the new HTML of the parts of the page that change."""

import time
from collections.abc import Generator
from contextlib import closing
from typing import Any

import pictures
from comparison import REFRESH_SECONDS, run_comparison
from limits import ASK, EDIT, MOST_NEW_TOKENS, Refused, Settings, checked_edit, checked_prompt, checked_settings
from markup import escaped
from methods import TOKENIZER
from results import PLAIN, Answer, Comparison, status, waiting
from turns import Visitor, place_in_line
from zero_gpu import with_gpu

_run = with_gpu(run_comparison)


def compare(visitor: Visitor, number: int, *fields: Any) -> Generator[dict[str, str], None, None]:
    if number <= visitor.started:  # a double click can send the same comparison twice
        yield {}
        return
    visitor.started, state = number, None
    try:
        with closing(_states(*_checked(*fields))) as states:
            for state, message in states:
                if number <= visitor.stopped and state.outcome is None:
                    yield pictures.page(state, "Stopped.")
                    return
                yield pictures.page(state, message)
    except Refused as refusal:
        yield {"problem": escaped(str(refusal))}
    except Exception:
        if state is not None:
            yield pictures.page(state, "The comparison could not be finished. Try again.")
        raise


def _checked(
    prompt: str | None, method: str, budget: Any, temperature: Any, length: Any, tab: str = ASK, *edit: str | None
) -> tuple[list[int], Settings]:
    if tab != EDIT:
        return checked_prompt(prompt, TOKENIZER), checked_settings(method, budget, temperature, length)
    file, change = edit
    return checked_edit(file, change, checked_settings(method, budget, temperature, MOST_NEW_TOKENS), TOKENIZER)


def _states(prompt: list[int], settings: Settings) -> Generator[tuple[Comparison, str], None, None]:
    empty = Comparison(Answer(PLAIN), Answer(settings.method))
    with place_in_line() as count_ahead:
        while ahead := count_ahead():
            yield empty, waiting(ahead)
            time.sleep(REFRESH_SECONDS)
        yield empty, status(empty)  # ZeroGPU may take a while to find a GPU
        with closing(_run(prompt, settings)) as states:
            for state in states:
                yield state, status(state)
