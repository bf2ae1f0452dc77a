"""DSpark: a Markov head adds a bias from the previous draft, and a confidence head says how far to trust the result."""

from typing import Any

from ..dflash.branches import BranchingDrafter, Nodes, Scores


class DSparkDrafter(BranchingDrafter):
    """DeepSeek's DSpark. Lossless.

    Beyond its authors' code, every branch of a tree gets its own bias. Their confidence ends a chain, and here it
    scales the probabilities by which nodes compete for the budget.
    """

    def rescore(self, network: Any, nodes: Nodes) -> Scores:
        logits, embedded, handed_on = nodes.logits, None, None
        if network.config.markov_rank:
            embedded = network.markov_head.embed(nodes.tokens)
            bias, handed_on = network.markov_head(embedded, nodes.slot_states, nodes.before)
            logits = logits + bias
        confidence = network.confidence_head(nodes.slot_states, embedded) if network.config.confidence_inputs else None
        return Scores(logits, handed_on, confidence)
