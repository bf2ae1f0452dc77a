"""Every published layout of a local head, against the paper's steps written out plainly."""

import argparse

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from hf_specgen import LongShortFusion, load_drafter
from hf_specgen.drafters.dels import shortlist
from hf_specgen.networks.dflash import Blocks

from ...api.test_loading import assert_one_sentence
from ...support.networks import network_drafter
from ...support.tiny import VOCABULARY, random_prompts
from .reference import DRAFT_TOKENS, assert_offered, draft_logits, features, offers

WIDTH, STATE, RANK = 64, 10, 6
COUNTS = torch.arange(VOCABULARY - 3) * 7 % 50
PRIOR = torch.cat([COUNTS + 1, torch.ones(3)]).div(COUNTS.sum() + VOCABULARY).log()
SETTINGS = {"vocab_size": VOCABULARY, "embed_dim": WIDTH, "gru_hidden_dim": STATE, "low_rank_dim": RANK}


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + shape[0])) * 2 / shape[-1] ** 0.5


def gru_head(table, output, activation, settings, tensors):
    weights = random(3 * STATE, table.shape[1]), random(3 * STATE, STATE), random(RANK, STATE)
    names = ("prefix_gru.weight_ih_l0", "prefix_gru.weight_hh_l0", "rank_proj.weight")

    def logits(draft):
        state = torch.zeros(STATE)
        for token in draft:
            (r, z, n), (hr, hz, hn) = (weights[0] @ table[token]).chunk(3), (weights[1] @ state).chunk(3)
            state = torch.lerp((n + (r + hr).sigmoid() * hn).tanh(), state, (z + hz).sigmoid())
        return output @ activation(weights[2] @ state)

    state = dict(zip(names, weights, strict=True)) | tensors
    return {"model_config": {**SETTINGS, **settings}, "model_state_dict": state}, logits


def published(layout, target):
    """A file's name, its content, and its logits after a draft."""
    embedding, head = target.get_input_embeddings().weight, target.lm_head.weight
    table, free, down, up = (
        random(VOCABULARY, RANK),
        random(VOCABULARY, RANK).flip(0),
        random(RANK, WIDTH),
        random(WIDTH, RANK),
    )
    frozen = {"embed_tokens.weight": embedding * 0, "target_lm_head.weight": head * 0}  # to be skipped
    if layout == "low rank":
        return "local_head.pt", *gru_head(embedding, free, lambda x: x, {}, {"low_rank_lm_head.weight": free, **frozen})
    through_head = {"lm_head_mode": "target_lm_head", "rank_activation": "silu"}
    if layout == "target head":
        return "local_head.pt", *gru_head(embedding, head @ up, silu, through_head, {"rank_to_hidden.weight": up})
    if layout == "factorised":
        tensors = {"rank_to_hidden.weight": up, "embed_down_proj.weight": down, **frozen}
        return "local_head.pt", *gru_head(embedding @ down.T, head @ up, silu, through_head, tensors)
    if layout == "merged":
        settings = {"rnn_parameterization": "direct_vocab", "embed_dim": RANK, "rank_activation": "silu"}
        tensors = {"embed_tokens.weight": table, "low_rank_lm_head.weight": free}
        return "merged_rnn_local_head.pt", *gru_head(table, free, silu, settings, tensors)
    if layout == "markov":
        content = {"model_config": {"rank": RANK}, "model_state_dict": {"down_proj": down.T, "up_proj": up.T, **frozen}}
        return "markov_local_head.pt", content, lambda draft: head @ up @ down @ embedding[draft[-1]]
    content = {"embedding_weight": table, "lm_head_weight": free}
    return "merged_markov_local_head.pt", content, lambda draft: free @ table[draft[-1]]


@pytest.fixture
def dflash(target, tmp_path):
    network_drafter("dflash", target, DRAFT_TOKENS.tolist()).save_pretrained(tmp_path / "dflash")
    return tmp_path / "dflash"


@pytest.fixture
def head(target, tmp_path):
    name, content, _ = published("low rank", target)
    torch.save(content, tmp_path / name)
    torch.save({"counts": COUNTS}, tmp_path / "loss_mask_unigram.pt")
    return tmp_path


def reordered(long, fused, count):
    """DFlash's likeliest tokens share their probability out by the fused scores, and the others get none."""
    listed = long.topk(min(count, len(long))).indices
    probabilities = torch.zeros_like(long).index_copy(0, listed, fused[listed].softmax(dim=0))
    return probabilities * long.softmax(dim=0)[listed].sum()


def test_only_a_shortlist_is_fused_and_sampling_leaves_the_other_tokens_as_they_were(target, dflash, head, monkeypatch):
    monkeypatch.setattr(shortlist, "SHORTLIST", 10)
    short, drafter = published("low rank", target)[2], load_drafter(target, dflash, local_head=head, budget=24)
    found = draft_logits(target, drafter)
    offered = {(ids.shape[1], path): own for ids, paths in offers(target, drafter) for path, own in paths.items()}
    assert sum(len(path) > 1 for _, path, _ in found) > 3
    for ids, path, logits in found:
        long = block_logits(target, drafter, ids)[len(path), DRAFT_TOKENS]
        expected = long.softmax(dim=0)
        if path:
            listed = reordered(long, long + 0.3 * (short(path) - PRIOR)[DRAFT_TOKENS], 10)
            expected = listed.where(listed > 0, expected)
            if (children := offered.get((ids.shape[1], path))) is not None:
                assert dict(children) == pytest.approx(
                    {int(DRAFT_TOKENS[at]): listed[at].item() for at in listed.nonzero()}, abs=1e-4
                )
        torch.testing.assert_close(logits.softmax(dim=0)[DRAFT_TOKENS], expected, atol=1e-4, rtol=0)


def block_logits(target, drafter, ids):
    network = drafter.modules.network
    context = network.read(features(target, ids[:, :-1], drafter.aux_layers)[0], 0)
    return target.lm_head(
        network([Blocks(context, 0, torch.tensor([ids.shape[1] - 1]), ids[0, -1:])], drafter.shared)[0]
    )


@pytest.mark.parametrize("layout", ["low rank", "target head", "factorised", "merged", "markov", "merged markov"])
def test_every_branch_is_fused_as_in_the_paper(target, dflash, tmp_path, monkeypatch, layout):
    monkeypatch.setattr(shortlist, "SHORTLIST", VOCABULARY)
    name, content, short = published(layout, target)
    torch.save(content, tmp_path / name)
    torch.save({"counts": COUNTS}, tmp_path / "loss_mask_unigram.pt")
    alpha, beta = [0.9, 0.5, 0.7], 0.2
    drafter = load_drafter(target, dflash, local_head=tmp_path, alpha=alpha, beta=beta, budget=40)
    rounds = offers(target, drafter)
    assert len({path[0] for _, found in rounds for path in found if len(path) > 1}) > 2
    for ids, found in rounds:
        long = block_logits(target, drafter, ids)
        for path, children in found.items():
            fused = long[len(path)] + (alpha[len(path) - 1] * short(path) - beta * PRIOR if path else 0)
            assert_offered(children, fused[DRAFT_TOKENS], DRAFT_TOKENS)


def test_a_file_as_the_authors_trainer_saves_it(target, dflash, head):
    expected = drafts(target, dflash, local_head=head)
    name, content, _ = published("low rank", target)
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(2))]).state_dict()
    torch.save({**content, "args": argparse.Namespace(rate=1e-3), "optimizer_state_dict": optimizer}, head / name)
    assert drafts(target, dflash, local_head=head) == expected


@pytest.mark.parametrize("layout", ["low rank", "merged", "target head"])
def test_a_head_without_the_models_padding_gives_it_no_share(target, head, layout):
    name, content, short = published(layout, target)
    content["model_config"]["vocab_size"] = known = VOCABULARY - 3
    state = content["model_state_dict"]
    state.update({name: one[:known] for name, one in state.items() if len(one) == VOCABULARY})
    torch.save(content, head / name)
    fusion = LongShortFusion.from_pretrained(head / name, target, alpha=1, beta=0.5)
    scores = fusion(torch.tensor([[5, 6]]), torch.zeros(1, VOCABULARY))[0]
    torch.testing.assert_close(scores[:known], (short([5, 6]) - PRIOR / 2)[:known], atol=1e-4, rtol=0)
    assert scores[known:].tolist() == [-torch.inf] * 3


def drafts(target, *source, **options):
    drafter = load_drafter(target, *source, budget=12, **options)
    output = target.generate(
        **random_prompts(), max_new_tokens=12, assistant_model=drafter, return_dict_in_generate=True
    )
    return [one.trees[0].tokens for one in output.speculation.rounds]


def test_weights_of_zero_give_dflash_and_the_defaults_are_the_papers(target, dflash, head):
    assert drafts(target, dflash, local_head=head, alpha=0, beta=0) == drafts(target, dflash)
    usual = drafts(target, dflash, local_head=head)
    assert usual == drafts(target, dflash, local_head=head, alpha=0.3, beta=0.3) != drafts(target, dflash)


def test_files_by_name_and_every_form_of_prior(target, dflash, head):
    expected, other = drafts(target, dflash, local_head=head), head / "elsewhere"
    other.mkdir()
    torch.save(COUNTS, other / "bare.pt")
    np.savez(other / "loss_mask_unigram.npz", counts=COUNTS.numpy())
    assert drafts(target, dflash, local_head=str(head / "local_head.pt")) == expected
    (head / "loss_mask_unigram.pt").unlink()
    for prior in (other / "bare.pt", other):
        assert drafts(target, dflash, local_head=head, prior=prior) == expected
    with pytest.raises(ValueError, match="pass `prior`, or `beta=0`"):
        drafts(target, dflash, local_head=head)
    assert drafts(target, dflash, local_head=head, beta=0) != expected


def test_a_drafter_saves_its_head_and_weights(target, dflash, head):
    options = {"local_head": head, "alpha": [1, 0.5, 2], "beta": 0.6}
    load_drafter(target, dflash, budget=4, **options).save_pretrained(head / "both")
    assert drafts(target, head / "both") == drafts(target, dflash, **options)
    assert drafts(target, dflash, local_head=head / "both") == drafts(target, dflash, **options)
    assert drafts(target, head / "both", local_head=None) == drafts(target, dflash)


def test_the_fusion_is_a_processor_for_plain_generate(target, head):
    short = published("low rank", target)[2]
    fusion = LongShortFusion.from_pretrained(head, target, alpha=0.8, prompt_length=12)
    options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    output = target.generate(**random_prompts([12, 12]), max_new_tokens=20, logits_processor=[fusion], **options)
    for step, (scores, logits) in enumerate(zip(output.scores, output.logits, strict=True)):
        draft = output.sequences[1, 12 : 12 + step][-15:]
        torch.testing.assert_close(scores[1], logits[1] + (0.8 * short(draft) - 0.3 * PRIOR if step else 0))


def edit(folder, change):
    content = torch.load(folder / "local_head.pt", weights_only=True)
    change(content)
    torch.save(content, folder / "local_head.pt")


@pytest.mark.parametrize(
    ("spoil", "options", "words"),
    [
        (lambda f: edit(f, lambda c: c["model_state_dict"].pop("rank_proj.weight")), {}, "lacks the tensor rank_proj"),
        (lambda f: edit(f, lambda c: c["model_state_dict"].update(x=torch.ones(1))), {}, "unknown tensor x"),
        (lambda f: edit(f, lambda c: c["model_config"].update(low_rank_dim=5)), {}, "misshapen tensors rank_proj"),
        (lambda f: edit(f, lambda c: c["model_config"].update(vocab_size=9)), {}, "vocabulary of 9 tokens"),
        (lambda f: edit(f, lambda c: c.update(code=np.ones(1))), {}, "not safe to open"),
        (lambda f: edit(f, dict.clear), {}, "holds no local head"),
        (lambda f: (f / "local_head.pt").write_bytes(b"version https"), {}, "damaged"),
        (lambda f: (f / "local_head.pt").unlink(), {}, "No local head was found"),
        (lambda f: torch.save(torch.ones(97), f / "loss_mask_unigram.pt"), {}, "97 entries"),
        (lambda f: torch.save({"other": COUNTS}, f / "loss_mask_unigram.pt"), {}, "no tensor `counts`"),
        (None, {"alpha": [0.3, 0.3]}, "fuses 3 drafts"),
        (None, {"beta": float("nan")}, "`beta` must be a number"),
        (None, {"alpha": "0.3"}, "`alpha` must be a number"),
        (None, {"local_head": None, "alpha": 0.3}, "pass `local_head`"),
        (None, {"local_head": 3}, "must be a folder"),
    ],
)
def test_what_does_not_fit_is_named(target, dflash, head, spoil, options, words):
    if spoil:
        spoil(head)
    with pytest.raises((ValueError, TypeError, OSError), match=words) as caught:
        load_drafter(target, dflash, **{"local_head": head, "budget": 4, **options})
    assert_one_sentence(caught)
