"""Deltas in OpenAI's two forms of answer, whole or as a stream."""

import time
import uuid
from collections.abc import Iterator
from dataclasses import astuple, replace
from itertools import accumulate
from typing import Any

from .protocol import ChatBody, CompletionBody, Delta, Usage


class Responder:
    def __init__(self, body: ChatBody | CompletionBody, model: str) -> None:
        self._is_chat, self._copies = isinstance(body, ChatBody), body.n or 1
        prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._whole: dict[int, Delta] = {}
        self.usage = Usage()

    def add(self, delta: Delta) -> Iterator[dict[str, Any]]:
        """Returns its chunks for a stream."""
        is_first = delta.index not in self._whole
        whole = self._whole.setdefault(delta.index, Delta(delta.index))
        chunks = self._chunks(delta, is_first, len(whole.content))
        whole.content += delta.content
        whole.reasoning += delta.reasoning
        whole.tool_calls += delta.tool_calls
        whole.finish_reason = delta.finish_reason
        if delta.logprobs is not None:
            whole.logprobs = whole.logprobs or []
            whole.logprobs += delta.logprobs
        if (usage := delta.usage) is not None:
            if delta.index % self._copies:  # a prompt counts once, however many answers it gets
                usage = replace(usage, prompt_tokens=0, cached_tokens=0)
            self.usage = Usage(*map(sum, zip(astuple(self.usage), astuple(usage), strict=True)))
        return chunks

    def whole(self) -> dict[str, Any]:
        choices = [self._choice(self._whole[index], 0) for index in sorted(self._whole)]
        for choice in choices if self._is_chat else ():
            message = choice["message"] = {"role": "assistant", "content": "", **choice.pop("delta")}
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [{name: one for name, one in call.items() if name != "index"} for call in calls]
                message["content"] = message["content"] or None
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, "usage": self._usage()}

    def usage_chunk(self) -> dict[str, Any]:
        return self._chunk() | {"usage": self._usage()}

    def _chunks(self, delta: Delta, is_first: bool, offset: int) -> Iterator[dict[str, Any]]:
        if is_first or delta.content or delta.reasoning or delta.tool_calls or delta.logprobs or delta.finish_reason:
            choice = self._choice(delta, offset)
            if is_first and self._is_chat:
                choice["delta"] = {"role": "assistant", "content": "", **choice["delta"]}
            yield self._chunk(choice)

    def _chunk(self, *choices: dict[str, Any]) -> dict[str, Any]:
        return {
            **self._head,
            "object": "chat.completion.chunk" if self._is_chat else "text_completion",
            "choices": choices,
        }

    def _choice(self, delta: Delta, offset: int) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": delta.index, "finish_reason": delta.finish_reason, "logprobs": None}
        if delta.logprobs is not None:
            choice["logprobs"] = {"content": delta.logprobs} if self._is_chat else _as_columns(delta.logprobs, offset)
        if not self._is_chat:
            return choice | {"text": delta.content}
        parts = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": delta.tool_calls}
        return choice | {"delta": {name: part for name, part in parts.items() if part}}

    def _usage(self) -> dict[str, Any]:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {
                "accepted_prediction_tokens": usage.accepted_prediction_tokens,
                "rejected_prediction_tokens": usage.rejected_prediction_tokens,
            },
        }


def _as_columns(logprobs: list[dict[str, Any]], offset: int) -> dict[str, Any]:
    tokens = [one["token"] for one in logprobs]
    return {
        "tokens": tokens,
        "token_logprobs": [one["logprob"] for one in logprobs],
        "top_logprobs": [{top["token"]: top["logprob"] for top in [*one["top_logprobs"], one]} for one in logprobs],
        "text_offset": list(accumulate(map(len, tokens), initial=offset))[:-1],
    }
