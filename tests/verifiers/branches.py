"""Every way in which a random procedure can go, with its chance."""

from collections import defaultdict
from unittest import mock

import torch

from hf_specgen.core import draft_sampling
from hf_specgen.core.draft_sampling import DraftSampling
from hf_specgen.core.tree import Tree


def outcomes(procedure):
    found, waiting = defaultdict(float), [[]]
    while waiting:
        run = _Run(waiting.pop(), waiting)
        with (
            mock.patch.object(draft_sampling, "categorical", run.pick),
            mock.patch.object(draft_sampling, "bernoulli", run.flip),
        ):
            result = procedure()
        found[result] += run.chance
    return found


class _Run:
    """Repeats some choices, then takes the first way at each fork and leaves the others waiting."""

    def __init__(self, choices, waiting):
        self.choices, self.waiting, self.made, self.chance = choices, waiting, 0, 1.0

    def pick(self, weights, _generator=None):
        weights = weights.tolist() if isinstance(weights, torch.Tensor) else weights
        if self.made == len(self.choices):
            first, *others = (index for index, weight in enumerate(weights) if weight > 1e-13)
            self.waiting += [[*self.choices, other] for other in others]
            self.choices.append(first)
        choice, self.made = self.choices[self.made], self.made + 1
        self.chance *= weights[choice] / sum(weights)
        return choice

    def flip(self, chance, _generator=None):
        return self.pick([min(chance, 1), max(1 - chance, 0)]) == 0


def drawn_tree(draft_at, widths, scheme="without-replacement"):
    """Each node at depth d has `widths[d]` children. `draft_at` gives the distribution after a path."""
    tree, level, rule = Tree.root(0), [0], DraftSampling("test", scheme, lambda logits: logits)
    for width in widths:
        parents, level = level, []
        for parent in parents:
            probs = draft_at(tree.path_to(parent))
            tokens, tree.distributions[parent] = rule.children(probs.log(), probs, width, None)
            level += [tree.add(parent, token) for token in tokens]
    return tree
