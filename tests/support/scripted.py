"""A drafter that knows the answer, and is wrong as often as a test wants."""

import random

from hf_specgen.core.tree import Tree
from hf_specgen.drafters.base import Drafter, DraftState, Settings
from hf_specgen.drafters.proposer import Proposer


class ScriptedDrafter(Drafter):
    """Offers the next token of `texts` with probability `quality`, behind decoys if it may branch."""

    def __init__(self, model, texts, quality=0.8, seed=0, **settings):
        super().__init__(model, Settings(**{"budget": 8, **settings}))
        self.texts, self.quality, self.random = texts, quality, random.Random(seed)
        self.size = min(model.config.get_text_config(decoder=True).vocab_size, 60)
        self.begun = 0

    def loaded_memory(self):
        return None

    def begin(self, request):
        """Rows begin in order, and `texts` holds the new tokens of each."""
        self.begun += 1
        return ScriptedState(request, self, self.texts[(self.begun - 1) % len(self.texts)])

    def proposer(self, target):
        return ScriptedProposer(self, target)


class ScriptedProposer(Proposer):
    """Its trees are in no order of probability, which no real drafter's are."""

    def propose(self, budgets):
        return {key: self.states[key].tree(budget) for key, budget in budgets.items()}


class ScriptedState(DraftState):
    def __init__(self, request, drafter, text):
        super().__init__(request)
        self.drafter, self.text, self.prompt_length = drafter, text, len(request.prompt)

    def candidates(self, path):
        return []

    def learn(self, result):
        pass

    def tree(self, budget):
        dice, most = self.drafter.random, budget.max_nodes
        tree, node = Tree.root(self.tokens[-1]), 0
        for right in self.text[len(self.tokens) - self.prompt_length :][: budget.depth]:
            wrong, other = dice.sample([token for token in range(4, self.drafter.size) if token != right], 2)
            if budget.branches and len(tree) + 2 < most and dice.random() < 0.6:
                decoy = tree.add(node, other)
                if tree.depths[decoy] < budget.depth and dice.random() < 0.5:
                    tree.add(decoy, right)
            if len(tree) == most:
                break
            node = tree.add(node, right if dice.random() < self.drafter.quality else wrong)
        return tree
