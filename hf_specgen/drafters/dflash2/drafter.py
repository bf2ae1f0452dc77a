"""DFlash 2: a selector rescores each slot's likeliest tokens by the draft before them."""

from typing import Any

from ..dflash.branches import BranchingDrafter, Nodes, Scores


class DFlash2Drafter(BranchingDrafter):
    """z-lab's DFlash 2 with `shape="chain"`. Lossless. Beyond its authors' code, every branch of a tree is rescored."""

    def rescore(self, network: Any, nodes: Nodes) -> Scores:
        return Scores(network.candidate_selector(nodes.logits, nodes.slot_states, nodes.tokens, self.draft_tokens))
