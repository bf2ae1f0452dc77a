"""Times a server from outside, as several clients that each wait for one answer before they ask for the next."""

import json
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from .prompts import Question
from .run import WARM_UP_PROMPT

TIMEOUT = 1800  # seconds without a byte
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # a proxy would be timed too


class Answer(NamedTuple):
    text: str
    tokens: int
    first_token_seconds: float
    seconds: float


class Client(NamedTuple):
    url: str  # ends with /v1
    options: dict[str, Any]  # further fields of each request
    key: str | None = None

    def ask(self, prompt: str, **more: Any) -> Answer:
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        body = {"messages": [{"role": "user", "content": prompt}], **stream, **self.options, **more}
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        request = urllib.request.Request(f"{self.url.rstrip('/')}/chat/completions", json.dumps(body).encode(), headers)
        start, first, text, tokens = perf_counter(), None, "", None
        try:
            with _direct.open(request, timeout=TIMEOUT) as response:
                for chunk in _chunks(response):
                    tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
                    for delta in (choice.get("delta") or {} for choice in chunk.get("choices", ())):
                        text += (delta.get("reasoning_content") or "") + (delta.get("content") or "")
                    first = first or (perf_counter() if text else None)
        except urllib.error.HTTPError as error:
            raise OSError(f"{self.url} refused a request with status {error.code}: {error.read(500)!r}") from None
        except urllib.error.URLError as error:
            raise OSError(f"Cannot reach {self.url} ({error.reason}): start the server, or correct `--url`.") from None
        if tokens is None:
            raise OSError(f"{self.url} did not say how many tokens it wrote: time a server that reports `usage`.")
        end = perf_counter()
        return Answer(text, tokens, (first or end) - start, end - start)

    def measure(self, questions: Sequence[Question], concurrency: int) -> dict[str, Any]:
        self.ask(WARM_UP_PROMPT, max_tokens=8)
        with ThreadPoolExecutor(concurrency) as clients:
            start = perf_counter()
            answers = list(clients.map(self.ask, [question.turns[0] for question in questions]))
            seconds = perf_counter() - start
        firsts, tokens = [one.first_token_seconds for one in answers], sum(one.tokens for one in answers)
        gaps = [(one.seconds - one.first_token_seconds) / max(one.tokens - 1, 1) for one in answers]
        return {
            "requests": len(answers),
            "tokens": tokens,
            "tokens_per_second": tokens / seconds,
            "first_token_seconds": _median_and_worst(firsts),
            "seconds_per_token": _median_and_worst(gaps),
        }


def _chunks(response: Any) -> Iterator[dict[str, Any]]:
    for line in response:
        if line.startswith(b"data:") and b"{" in line:
            if "error" in (chunk := json.loads(line[5:])):
                raise OSError(f"The server failed in the middle of an answer: {chunk['error']}")
            yield chunk


def _median_and_worst(values: list[float]) -> dict[str, float]:
    return {"median": float(np.median(values)), "p95": float(np.percentile(values, 95))}


@contextmanager
def started_server(arguments: Sequence[str], kind: str = "serve") -> Iterator[tuple[str, "subprocess.Popen[str]"]]:
    """Runs `hf-specgen serve` on a free port, and gives its address and its process."""
    command = [sys.executable, "-m", "hf_specgen", kind, "--port", "0", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr is not None
        try:
            line = ""
            for line in process.stderr:
                if line.startswith("Serving "):
                    break
            else:
                raise OSError(f"The server did not start: {line.strip()}")
            threading.Thread(target=sys.stderr.writelines, args=(process.stderr,), daemon=True).start()
            yield line.split()[-1], process
        finally:
            process.terminate()
            process.wait()
