"""A drafter that knows the answer, and is wrong as often as a test wants."""

import random

from hf_specgen.core.tree import Tree
from hf_specgen.drafters.base import Drafter, DraftState, Settings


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


class ScriptedState(DraftState):
    def __init__(self, request, drafter, text):
        super().__init__(request)
        self.drafter, self.text, self.prompt_length = drafter, text, len(request.prompt)

    def propose(self, allowance):
        dice, room = self.drafter.random, len(allowance.min_probs) + 1
        tree, node = Tree.root(self.tokens[-1]), 0
        for right in self.text[len(self.tokens) - self.prompt_length :][: allowance.depth]:
            wrong, other = dice.sample([token for token in range(4, self.drafter.size) if token != right], 2)
            if allowance.branches and len(tree) + 2 < room and dice.random() < 0.6:
                decoy = tree.add(node, other)
                if tree.depths[decoy] < allowance.depth and dice.random() < 0.5:
                    tree.add(decoy, right)
            if len(tree) == room:
                break
            node = tree.add(node, right if dice.random() < self.drafter.quality else wrong)
        return tree
