"""Known ways to get speculative sampling wrong. Each gives one token from the two distributions."""

from hf_specgen.core import draft_sampling


def _in_turn(target, draft, tokens, removes=False):
    for token in tokens:
        if draft_sampling.bernoulli((target[token] / draft[token]).item()):
            return token
        left = (target - draft).clamp(min=0)
        target = left / left.sum() if left.any() else target
        if removes:
            draft = _without(draft, token)
    return draft_sampling.categorical(target)


def _without(probs, token):
    probs = probs.clone()
    probs[token] = 0
    return probs / probs.sum()


def _two(draft):
    first = draft_sampling.categorical(draft)
    return [first, draft_sampling.categorical(_without(draft, first))]


def _cut_to_the_likeliest(target, draft):
    children = _two(draft)
    chances = [draft[child] for child in children]
    chances += [chance * draft[draft_sampling.categorical(draft)] for chance in chances]
    kept = sorted(range(4), key=lambda node: -chances[node])[:2]
    return _in_turn(target, draft, [child for node, child in enumerate(children) if node in kept], removes=True)


def _no_residual(target, draft):
    token = draft_sampling.categorical(draft)
    return (
        token if draft_sampling.bernoulli((target[token] / draft[token]).item()) else draft_sampling.categorical(target)
    )


# With the first token's distribution for the target (.1, .6, .3) and the drafter (.5, .3, .2).
MISTAKES = {
    "argmax against the soft draft": (lambda p, q: _in_turn(p, q, [int(q.argmax())]), (1 / 5, 3 / 5, 1 / 5)),
    "top two as if drawn": (lambda p, q: _in_turn(p, q, q.topk(2).indices.tolist(), True), (1 / 5, 4 / 5, 0)),
    "siblings sorted": (
        lambda p, q: _in_turn(p, q, sorted(_two(q), key=lambda token: -q[token]), True),
        (47 / 280, 75 / 112, 13 / 80),
    ),
    "rejected token not removed": (lambda p, q: _in_turn(p, q, _two(q)), (1 / 10, 27 / 50, 9 / 25)),
    "duplicates deleted": (
        lambda p, q: _in_turn(p, q, dict.fromkeys([draft_sampling.categorical(q), draft_sampling.categorical(q)])),
        (1 / 10, 57 / 100, 33 / 100),
    ),
    "unlikely draw discarded": (
        lambda p, q: _in_turn(p, q, [token for token in [draft_sampling.categorical(q)] if q[token] > 0.29]),
        (3 / 25, 18 / 25, 4 / 25),
    ),
    "tree cut after drawing": (_cut_to_the_likeliest, (9 / 80, 267 / 400, 11 / 50)),
    "no residual": (_no_residual, (7 / 50, 27 / 50, 8 / 25)),
    "argmax accepted": (
        lambda p, q: token if (token := draft_sampling.categorical(q)) == p.argmax() else draft_sampling.categorical(p),
        (7 / 100, 18 / 25, 21 / 100),
    ),
}
