import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import openai
import pytest
import uvicorn

from hf_specgen import load_drafter
from hf_specgen.serve.app import make_app
from hf_specgen.serve.local import LocalService
from hf_specgen.serve.settings import Settings

from ..project.space.stand_ins import byte_tokenizer
from ..support.tiny import tiny_model

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
CONTEXT = 1024


def chat_model():
    model, tokenizer = (
        tiny_model(num_hidden_layers=2, vocab_size=257, max_position_embeddings=CONTEXT),
        byte_tokenizer(),
    )
    tokenizer.chat_template, model.generation_config.eos_token_id = TEMPLATE, 0
    return model, tokenizer


def client_for(url, key="none"):
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120)


@contextmanager
def serving(keys=(), **limits):
    """A real server on a loopback port, in a thread."""
    (model, tokenizer), settings = chat_model(), Settings("org/tiny", len(keys) or 1, **limits)
    service = LocalService(lambda: (model, tokenizer, load_drafter(model, budget=8)), settings)
    server = uvicorn.Server(uvicorn.Config(make_app(service, settings, keys), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        root = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            yield SimpleNamespace(
                root=root, client=client_for(f"{root}/v1"), model=model, tokenizer=tokenizer, service=service
            )
        finally:
            server.should_exit = True
            thread.join()
            service.close()


@pytest.fixture(scope="module")
def server():
    with serving() as running:
        yield running


@pytest.fixture(scope="session")
def saved_chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for part in chat_model():
        part.save_pretrained(folder)
    return str(folder)


def chat(client, text="Hello", **options):
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    return client.chat.completions.create(**{"model": "", "messages": messages, "max_tokens": 20, **options})


def plain_tokens(server, text="Hello", count=20, **options):
    messages = [{"role": "user", "content": text}]
    ids = server.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
    return server.model.generate(ids, max_new_tokens=count, **options)[0, ids.shape[1] :].tolist()


def plain_text(server, *arguments, **options):
    return server.tokenizer.decode(plain_tokens(server, *arguments, **options), skip_special_tokens=True)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
