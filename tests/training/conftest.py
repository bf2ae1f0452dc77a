import copy

import pytest

from hf_specgen.training import run, writer

from ..support.tiny import tiny_model

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}{{ '<s>a:' if add_generation_prompt }}"
)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    """A tiny chat model whose next token mostly follows from the last, so that a little text teaches a drafter."""
    model, folder, tokenizer = tiny_model(), tmp_path_factory.mktemp("chat"), copy.deepcopy(tokenizer)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 0.03
    tokenizer.chat_template = TEMPLATE
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def short_texts(monkeypatch):
    monkeypatch.setattr(writer, "PROMPT_TOKENS", 8)
    monkeypatch.setattr(writer, "LONG_PROMPT_TOKENS", 8)
    monkeypatch.setattr(run, "WRITTEN_ANSWER_TOKENS", 32)
