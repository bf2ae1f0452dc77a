"""The model writes its own training text. Given only the opening of a user's turn, a chat model invents a prompt."""

import copy
import warnings
from typing import Any

from ..api.generation import FallbackWarning
from ..api.loading import load_drafter
from ..hf.chat import encode, generate_arguments, through_end
from ..hf.config import position_limit, token_set

PROMPT_TOKENS, ANSWER_TOKENS = 48, 192
ANSWER_TEMPERATURE = 0.7
_MARK = "hfspecgenmark"


class Writer:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model, self._tokenizer = model, copy.deepcopy(tokenizer)  # a copy, because padding may set its pad token
        # No drafts, but it runs on our kernels and drops finished rows from the batch.
        self._kernels = load_drafter(model, budget=1)
        self._ends = token_set(tokenizer.eos_token_id) | token_set(model.generation_config.eos_token_id)

    def prompts(self, count: int) -> list[list[int]]:
        tokenizer = self._tokenizer
        if tokenizer.chat_template:
            rendered = tokenizer.apply_chat_template([{"role": "user", "content": _MARK}], tokenize=False)
            opening = tokenizer.encode(rendered.partition(_MARK)[0], add_special_tokens=False)
        else:
            opening = []
        opening = opening or [next((one for one in (tokenizer.bos_token_id, *self._ends) if one is not None), 0)]
        length = min(PROMPT_TOKENS, position_limit(self._model) // 4)
        written = self._sample([opening] * count, length, temperature=1.0, top_k=200)
        if not tokenizer.chat_template:
            return [opening + [token for token in tokens if token not in self._ends] for tokens in written]
        return [encode(tokenizer, [tokenizer.decode(tokens, skip_special_tokens=True).strip()]) for tokens in written]

    def answers(self, prompts: list[list[int]]) -> list[list[int]]:
        return self._sample(prompts, ANSWER_TOKENS, temperature=ANSWER_TEMPERATURE, top_k=50)

    def _sample(self, rows: list[list[int]], length: int, temperature: float, top_k: int) -> list[list[int]]:
        arguments = generate_arguments(self._model, self._tokenizer, rows, length, temperature)
        arguments.update(top_k=top_k, top_p=1.0, eos_token_id=sorted(self._ends) or None, num_return_sequences=1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            output = self._model.generate(**arguments, assistant_model=self._kernels, return_dict_in_generate=False)
        return [through_end(row, self._ends) for row in output[:, arguments["input_ids"].shape[1] :].tolist()]
