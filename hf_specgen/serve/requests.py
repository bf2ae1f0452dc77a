"""From the body of a request to the choices that will answer it. All that can be refused is refused here."""

from functools import partial
from typing import Any

from ..api.batcher import Batcher, Request, config_with
from ..api.logprobs import LogprobRecorder
from ..api.predictions import Predictions
from ..grammars import GrammarLogitsProcessor
from ..hf.config import text_config, token_set
from ..hf.token_ids import MOST_CHARACTERS_PER_TOKEN
from .chat_format import call_schema, callable_functions, chat_text, offered_tools, requires_call
from .choice import Choice
from .parsing import CALLS_IN_TAGS, JsonCallParser, Parser, TemplateParser, response_template
from .penalties import Penalties
from .protocol import MOST_CHOICES, ApiError, ChatBody, CompletionBody, joined

LOWEST_TEMPERATURE = 1e-4  # below it the logits could overflow, and the text is greedy anyway
TOO_LONG = "context_length_exceeded"


class RequestReader:
    """Any thread may use it."""

    def __init__(self, model: Any, tokenizer: Any, batcher: Batcher, max_new_tokens: int) -> None:
        if not getattr(tokenizer, "is_fast", False):
            raise ValueError("The server needs a fast tokenizer: save one as tokenizer.json beside the model.")
        self._model, self._tokenizer, self._batcher, self._max_new_tokens = model, tokenizer, batcher, max_new_tokens
        self._template = response_template(tokenizer, model.config)
        self._end_tokens = token_set(model.generation_config.eos_token_id) or token_set(tokenizer.eos_token_id)

    def choices(self, body: ChatBody | CompletionBody, user: int) -> list[Choice]:
        is_chat, copies = isinstance(body, ChatBody), body.n or 1
        texts = [chat_text(self._tokenizer, body)] if isinstance(body, ChatBody) else _prompts(body)
        if len(texts) * copies > MOST_CHOICES:
            raise ApiError(400, f"A request may have {MOST_CHOICES} choices over all its prompts: split it.", "n")
        functions, schema = callable_functions(body) if isinstance(body, ChatBody) else [], _response_schema(body)
        if isinstance(body, ChatBody) and functions:
            schema = call_schema(functions, None if requires_call(body) else schema)
        config, prediction = self._config(body), self._prediction(body)
        arguments = {"tokenizer": self._tokenizer, "logits_processor": self._grammars(body, schema)}
        names = [function.name for function in functions]
        stops = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop or ()) if stop]
        choices: list[Choice] = []
        for text in texts:
            prompt, length = self._fitted(text, body)
            for _ in range(copies):
                seed = None if body.seed is None else (body.seed + len(choices) % copies) % 2**63
                recorder = _recorder(body)
                wrap = partial(_starting_with, [one for one in (recorder, self._penalties(body, prompt)) if one])
                request = Request(prompt, length, config, seed, prediction, user, wrap, arguments)
                choice = Choice(
                    len(choices),
                    request,
                    self._tokenizer,
                    end_tokens=self._end_tokens,
                    stops=stops,
                    parser=JsonCallParser(names) if names else self._parser(body, text, schema is not None),
                    recorder=recorder,
                    continues_prompt=not is_chat,
                    echo=(text if isinstance(text, str) else self._tokenizer.decode(text))
                    if getattr(body, "echo", 0)
                    else "",
                )
                choices.append(choice)
        return choices

    def _fitted(self, text: str | list[int], body: ChatBody | CompletionBody) -> tuple[list[int], int]:
        """The prompt's tokens, and the most that the answer may have."""
        most, param = self._batcher.longest_text, "messages" if isinstance(body, ChatBody) else "prompt"
        if isinstance(text, str) and len(text) > MOST_CHARACTERS_PER_TOKEN * most:
            raise ApiError(
                400, f"The prompt has far more than the {most:,} tokens that fit: shorten it.", param, TOO_LONG
            )
        # A chat template writes its special tokens itself.
        prompt = (
            self._tokenizer.encode(text, add_special_tokens=param == "prompt", verbose=False)
            if isinstance(text, str)
            else text
        )
        wanted = getattr(body, "max_completion_tokens", None) or body.max_tokens
        length = wanted or self._batcher.answer_length(prompt, self._max_new_tokens)
        try:
            self._batcher.check(prompt, length)
        except ValueError as error:
            raise ApiError(400, str(error), param, TOO_LONG if len(prompt) + length > most else None) from None
        return prompt, length

    def _config(self, body: ChatBody | CompletionBody) -> Any:
        """What a request leaves out comes from the model's generation config."""
        config, ends = self._model.generation_config, sorted(self._end_tokens) or None
        samples = bool(config.do_sample) if body.temperature is None else body.temperature >= LOWEST_TEMPERATURE
        chosen: dict[str, Any] = {
            "do_sample": samples,
            "repetition_penalty": body.repetition_penalty,
            "eos_token_id": ends,
        }
        if samples:  # without a 0, `generate` would take the top 50
            top_k = config.top_k or 0 if body.top_k is None else max(body.top_k, 0)
            chosen |= {"temperature": body.temperature, "top_p": body.top_p, "min_p": body.min_p, "top_k": top_k}
        return config_with(config, **{name: value for name, value in chosen.items() if value is not None})

    def _grammars(self, body: ChatBody | CompletionBody, schema: dict[str, Any] | None) -> list[Any]:
        if schema is None:
            return []
        try:
            return [GrammarLogitsProcessor(self._tokenizer, json_schema=schema, eos_token_id=self._end_tokens or None)]
        except ValueError as error:
            raise ApiError(400, str(error), "response_format" if body.response_format else "tools") from None

    def _penalties(self, body: ChatBody | CompletionBody, prompt: list[int]) -> Penalties | None:
        size, bias = text_config(self._model).vocab_size, body.logit_bias or {}
        if not all(0 <= token < size for token in bias):
            raise ApiError(400, f"The keys of `logit_bias` must be token ids from 0 to {size - 1}.", "logit_bias")
        presence, frequency = body.presence_penalty or 0.0, body.frequency_penalty or 0.0
        return Penalties(len(prompt), presence, frequency, bias) if presence or frequency or bias else None

    def _prediction(self, body: ChatBody | CompletionBody) -> Any:
        try:
            text = body.prediction and joined(body.prediction.content)
            return Predictions(text, self._model.config, self._tokenizer).by_row(1, 1)[0]
        except ValueError as error:
            raise ApiError(400, str(error), "prediction") from None

    def _parser(self, body: ChatBody | CompletionBody, prompt: Any, has_schema: bool) -> Parser:
        if has_schema or not isinstance(body, ChatBody):
            return Parser()
        tools = offered_tools(body)
        if self._template is not None:
            return TemplateParser(self._tokenizer, self._template, prompt, tools)
        return TemplateParser(self._tokenizer, CALLS_IN_TAGS, "", tools) if tools else Parser()


def _prompts(body: CompletionBody) -> list[Any]:
    if body.suffix or (body.best_of or 0) > (body.n or 1) or (body.echo and body.logprobs is not None):
        raise ApiError(
            400, "`suffix`, `best_of`, and `echo` together with `logprobs` are not supported: leave them out."
        )
    is_several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    return list(body.prompt) if is_several else [body.prompt]


def _response_schema(body: ChatBody | CompletionBody) -> dict[str, Any] | None:
    if (wanted := body.response_format) is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None:
        raise ApiError(400, "A `response_format` of type json_schema needs `json_schema.schema`.", "response_format")
    return wanted.json_schema.schema_


def _recorder(body: ChatBody | CompletionBody) -> LogprobRecorder | None:
    if isinstance(body, CompletionBody):
        return None if body.logprobs is None else LogprobRecorder(body.logprobs)
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    return LogprobRecorder(body.top_logprobs or 0) if body.logprobs else None


def _starting_with(first: list[Any], processors: list[Any]) -> list[Any]:
    return [*first, *processors]
