"""An attached drafter inside libraries that call `generate` themselves. They come with the `dev` extra."""

import pytest
import torch
import transformers

from hf_specgen import attach, load_drafter

from ..serve.conftest import chat_model

pytestmark = pytest.mark.slow


def test_langchain():
    langchain, (model, tokenizer) = pytest.importorskip("langchain_huggingface"), chat_model()
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, max_new_tokens=20, do_sample=False)
    llm = langchain.HuggingFacePipeline(pipeline=pipeline)
    plain, drafter = llm.invoke("Hello"), attach(model, load_drafter(model, budget=8))
    assert ([llm.invoke("Hello") for _ in range(2)], drafter.stats.accepted > 10) == ([plain] * 2, True)


def test_smolagents(tmp_path):
    smolagents, (model, tokenizer) = pytest.importorskip("smolagents"), chat_model()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    agents_model = smolagents.TransformersModel(str(tmp_path), max_new_tokens=20)

    def answer():
        return agents_model(
            [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], stop_sequences=["End"]
        ).content

    plain, drafter = answer(), attach(agents_model.model, load_drafter(agents_model.model, budget=8))
    assert ([answer(), answer()], drafter.stats.accepted > 10) == ([plain] * 2, True)


@pytest.mark.parametrize("mixed_precision", [False, True])
def test_grpo_in_trl_while_it_changes_the_weights(tmp_path, mixed_precision):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    sizes = {"max_steps": 3, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 16}
    quiet = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    config = trl.GRPOConfig(str(tmp_path), **sizes, **quiet, bf16=mixed_precision, learning_rate=0.01, temperature=0.3)
    (model, tokenizer), data = chat_model(), datasets.Dataset.from_dict({"prompt": ["one two one two"] * 3})
    tokenizer.pad_token = tokenizer.eos_token
    trainer = trl.GRPOTrainer(model, lambda completions, **_: [0.0, 1.0], config, data, processing_class=tokenizer)
    drafter, options = attach(trainer.model, load_drafter(trainer.model, budget=8)), {"max_new_tokens": 12}
    ids = torch.tensor([[5, 6, 7]])
    before = model.generate(ids, **options, assistant_model=False)
    trainer.train()
    assert drafter.stats.drafted > 0 < drafter.stats.accepted
    after = model.generate(ids, **options, assistant_model=False)
    assert not torch.equal(before, after)
    assert mixed_precision or torch.equal(model.generate(ids, **options), after)
