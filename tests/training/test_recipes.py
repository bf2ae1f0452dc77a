import json
from collections import Counter, defaultdict

import pytest
import torch
import transformers

from hf_specgen import load_drafter, train
from hf_specgen.runner.exits import Exits
from hf_specgen.training import context_sums
from hf_specgen.training.warm_tables import average_predictions

from ..support.tiny import random_prompts, tiny_model

load = transformers.AutoModelForCausalLM.from_pretrained


def rate(model, *source, **options):
    """On prompts that no training saw, with the text checked."""
    drafter = load_drafter(model, *source, budget=8, remember=False, **options)
    arguments = {**random_prompts([6] * 6, seed=5), "max_new_tokens": 10}
    assert torch.equal(model.generate(**arguments, assistant_model=drafter), model.generate(**arguments))
    return drafter.stats.tokens_per_pass


def test_warmed_tables_beat_empty_ones(model_folder, tmp_path):
    figures = train("retrieval", model_folder, tmp_path, tokens=3000)
    assert all(figure["after"] > figure["before"] for figure in figures.values())
    assert rate(load(model_folder), tmp_path) > 1.5 * rate(load(model_folder))
    assert "hf-specgen train retrieval --model chat0 " in (tmp_path / "README.md").read_text()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["README.md", "config.json", "drafter.safetensors"]


def test_entries_are_averages_smoothed_with_shorter_contexts_and_similar_tokens():
    seen = {
        "contexts": torch.tensor([[-1, -1, 1, 5], [-1, -1, 2, 5], [-1, -1, 3, 6]]),
        "tokens": torch.tensor([[7], [8], [9]]),
        "probabilities": torch.ones(3, 1),
    }
    embeddings = torch.tensor([[0.0, 0.0]] * 5 + [[1.0, 0.0], [-1.0, 0.0], [-1.0, 0.1]])
    (sums := context_sums.ContextSums()).add(seen)
    entries = {
        context: dict(zip(*entry, strict=True))
        for context, entry in average_predictions(sums.result(), embeddings).items()
    }
    assert {context for context in entries if len(context) > 1} == {(1, 5), (2, 5), (3, 6)}
    assert entries[5,] == pytest.approx({7: 0.25, 8: 0.25, 9: 0.5}, abs=0.01)
    assert entries[1, 5] == pytest.approx({7: 0.5, 8: 0.5 / 3, 9: 1 / 3}, abs=0.01)
    assert entries[7,][9] > 0.99  # never seen, but like token 6


def test_sums_are_those_of_a_plain_count_and_only_the_rarest_contexts_are_forgotten(monkeypatch):
    monkeypatch.setattr(context_sums, "MERGED_TOGETHER", 50)
    monkeypatch.setattr(context_sums, "MOST_CONTEXTS", 100)
    generator, sums, plain = torch.Generator().manual_seed(0), context_sums.ContextSums(), defaultdict(Counter)
    for _ in range(40):
        contexts, shares = torch.randint(4, (30, 4), generator=generator), torch.rand(30, 3, generator=generator)
        tokens = torch.rand(30, 12, generator=generator).argsort()[:, :3]
        sums.add({"contexts": contexts, "tokens": tokens, "probabilities": shares})
        for context, own, values in zip(contexts.tolist(), tokens.tolist(), shares.tolist(), strict=True):
            for length in (1, 2):
                plain[(*[-1] * (4 - length), *context[-length:])].update(dict(zip(own, values, strict=True)))
    table = sums.result()
    assert len(table.keys) == 100
    for context, _, tokens, values in zip(*(one[:20].tolist() for one in table[1:]), strict=True):
        assert dict(zip(tokens[:12], values, strict=False)) == pytest.approx(dict(plain[tuple(context)]), rel=1e-4)


def test_the_adapter_helps_and_the_model_is_left_as_found(model_folder, tmp_path):
    model = load(model_folder).train()
    weights, rng_state = {name: one.clone() for name, one in model.state_dict().items()}, torch.get_rng_state()
    agreement = train("echo", model, tmp_path, tokens=3000, exit_layer=1)["early agreement"]
    assert agreement["after"] > agreement["before"] + 0.3
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert model.training
    assert all(one.requires_grad and one.grad is None for one in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert rate(model.eval(), tmp_path) > 1.3 * rate(model, "echo", exit_layer=1)
    assert rate(model, tmp_path, rule="path") > 1.3 * rate(model, "echo", exit_layer=1, rule="path")  # adapter alone
    with pytest.raises(ValueError, match="trained for `exit_layer=1`"):
        load_drafter(model, tmp_path, exit_layer=2)


@pytest.mark.parametrize("full", [False, True])
def test_layerskip_saves_a_changed_model_of_the_same_size_and_says_so(model_folder, tmp_path, full, caplog):
    model = load(model_folder)
    figures = train("echo", model, tmp_path, tokens=3000, exit_layer=2, layerskip=True, full=full)
    tuned = load(tmp_path)
    assert tuned.state_dict().keys() == model.state_dict().keys()
    torch.testing.assert_close(model.state_dict(), load(model_folder).state_dict(), atol=0, rtol=0)
    assert torch.equal(tuned.lm_head.weight, model.lm_head.weight) != full
    assert early_loss(tuned, model) < early_loss(model, model)
    assert set(figures) == {"early agreement", "loss of the last layer"}
    assert load_drafter(tuned, "echo", budget=4).exit_layer == 2
    assert "changed model" in caplog.text
    assert "changed model" in (tmp_path / "README.md").read_text()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).chat_template


def early_loss(model, teacher):
    ids = random_prompts([40] * 8)["input_ids"]
    early = model.lm_head(model.model.norm(model(ids, output_hidden_states=True).hidden_states[2]))
    return torch.nn.functional.cross_entropy(early.flatten(0, 1), teacher(ids).logits.flatten(0, 1).softmax(-1))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "phi"])
@torch.no_grad()
def test_exits_give_the_models_own_states_and_logits(model_type):
    model, ids = tiny_model(model_type), random_prompts()["input_ids"]
    plain, exits, some = model(ids, output_hidden_states=True), Exits(model), torch.tensor([3, 50, 9])
    early, last = exits.states(ids, [1, 4])
    torch.testing.assert_close(early, plain.hidden_states[1])
    torch.testing.assert_close(exits.logits(last[0]), plain.logits[0])
    torch.testing.assert_close(exits.logits(last[0], some), plain.logits[0][:, some])


@pytest.mark.parametrize("has_template", [True, False])
def test_a_users_prompts_answers_and_texts(model_folder, tokenizer, tmp_path, has_template):
    records = [{"prompt": f"Why{n}?"} for n in range(6)] + [{"prompt": "Hi", "answer": "Ho"}, {"text": "Once" * 300}]
    (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, records)))
    given = None if has_template else tokenizer
    train("retrieval", model_folder, tmp_path / "out", data=tmp_path / "mine.jsonl", tokenizer=given)
    config = (tmp_path / "out" / "config.json").read_text()
    assert "--data mine.jsonl" in config
    assert str(tmp_path) not in config
    warmed = load_drafter(load(model_folder), tmp_path / "out", budget=2).memory.warmed
    assert warmed.longest_match(tuple(tokenizer.encode("Why")))[0] > 1
