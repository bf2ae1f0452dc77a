"""Keys, limits, hang-ups and failures."""

import http.client
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import pytest

from hf_specgen.engine import Engine
from hf_specgen.serve.penalties import Penalties

from .conftest import chat, client_for, plain_text, serving, wait_until

LONG = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 900, "logit_bias": {"0": -100}}


def sent(server, method, path, body=None):
    connection = http.client.HTTPConnection(server.root.removeprefix("http://"), timeout=60)
    connection.request(method, path, body)
    return connection


def fetched(server, *request):
    with closing(sent(server, *request)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


@contextmanager
def paused(monkeypatch):
    """The engine stands still before its next pass."""
    going = threading.Event()
    monkeypatch.setattr(Engine, "step", lambda self, step=Engine.step: going.wait() and step(self))
    try:
        yield
    finally:
        going.set()


def test_each_key_has_its_own_prefix_cache_and_tables():
    with serving(keys=("first", "second")) as server:
        for client in (server.client, client_for(f"{server.root}/v1", "firs")):
            for call in (client.models.list, lambda client=client: chat(client)):
                with pytest.raises(openai.AuthenticationError):
                    call()
        found = []
        for key in ("first", "second", "first"):
            usage = chat(client_for(f"{server.root}/v1", key)).usage
            metrics = dict(line.rsplit(" ", 1) for line in fetched(server, "GET", "/metrics")[1].splitlines())
            found.append(
                (usage.prompt_tokens_details.cached_tokens, float(metrics["hf_specgen_accepted_drafts_total"]))
            )
        cached, drafts = zip(*found, strict=True)
        assert (cached, drafts[1], drafts[2] > 3 * drafts[0]) == ((0, 0, 21), 2 * drafts[0], True)
        assert metrics['hf_specgen_requests_total{status="401"}'] == "4.0"
        assert fetched(server, "GET", "/health") == (200, '{"status":"ok"}')


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_hang_up_frees_its_slot(monkeypatch, stream):
    with serving(most_running=1, most_waiting=1) as server:
        with paused(monkeypatch):
            connections = [
                sent(server, "POST", "/v1/chat/completions", json.dumps(LONG | {"stream": stream})) for _ in range(2)
            ]
            wait_until(lambda: server.service._choices == 2)
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                chat(server.client)
            for connection in connections:
                connection.close()
            wait_until(lambda: server.service._choices == 0)
        assert chat(server.client).choices[0].message.content == plain_text(server)
        assert server.service._batcher._drafter.stats.tokens <= 21
        assert 'hf_specgen_requests_total{status="499"} 2.0' in fetched(server, "GET", "/metrics")[1]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[1]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud83c"}', b'{"prompt": "a", "temperature": NaN}'],
    ids=lambda body: str(body[:20]),
)
def test_a_body_that_is_no_request(server, body):
    status, text = fetched(server, "POST", "/v1/completions", body)
    assert (status, json.loads(text)["error"].keys()) == (400, {"message", "type", "param", "code"})


def test_other_routes(server):
    for path, expected in (("/docs", 404), ("/v1/completions", 405)):
        status, text = fetched(server, "GET", path)
        assert (status, "POST to /v1/chat/completions" in json.loads(text)["error"]["message"]) == (expected, True)


def test_a_request_that_fails_harms_no_other(server, monkeypatch):
    monkeypatch.setattr(Penalties, "__call__", lambda _, ids, scores: scores if ids.shape[1] < 30 else 1 / 0)
    with ThreadPoolExecutor(3) as clients:
        with paused(monkeypatch):
            good, whole = clients.submit(chat, server.client), clients.submit(chat, server.client, presence_penalty=1)
            streamed = clients.submit(lambda: list(chat(server.client, presence_penalty=1, stream=True)))
            wait_until(lambda: server.service._choices == 3)
        assert good.result().choices[0].message.content == plain_text(server)
        assert (type(whole.exception()), type(streamed.exception())) == (openai.InternalServerError, openai.APIError)
