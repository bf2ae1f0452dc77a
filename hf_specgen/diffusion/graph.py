"""PSD's draft graph, and the two rules that accept a path through it."""

from collections.abc import Sequence
from typing import NamedTuple

from .canvas import Canvas
from .policies import Guess


class Node(NamedTuple):
    canvas: Canvas
    drafts: frozenset[tuple[int, int]]  # the positions and tokens that it adds to the root


def draft_graph(root: Canvas, ranked: list[Guess], depth: int, within_block: bool) -> list[Node]:
    """The root, and two nodes for each depth d: the d most confident guesses, and the first d - 1 with the one after.

    The last depth has only the first kind. A node's parents are the nodes with one of its guesses fewer. A node that
    needs no pass is left out: one that ends the text or, with `within_block`, its block.
    """
    nodes = [Node(root, frozenset())]
    for count in range(1, min(depth, len(ranked)) + 1):
        choices = ranked[count - 1 : count + (count < depth)]
        for guesses in ([*ranked[: count - 1], last] for last in choices):
            canvas = root.revealing(guesses)
            if not canvas.is_finished and not (within_block and canvas.block_start != root.block_start):
                nodes.append(Node(canvas, frozenset((guess.position, guess.token) for guess in guesses)))
    return nodes


def accept_hierarchically(nodes: Sequence[Node], steps: Sequence[list[Guess]]) -> int:
    """The deepest node with an accepted parent whose step reveals the token that the node adds.

    `steps` has what the policy reveals on each node, or on the first few. That may be more than the child holds, so
    the child can be a state that the policy never reaches.
    """
    accepted, deepest = {nodes[0].drafts: 0}, 0
    for index, node in enumerate(nodes):
        parents = ((accepted.get(node.drafts - {draft}, len(steps)), draft) for draft in node.drafts)
        if any(parent < len(steps) and draft in (guess[:2] for guess in steps[parent]) for parent, draft in parents):
            accepted[node.drafts] = index
            deepest = index if len(node.drafts) > len(nodes[deepest].drafts) else deepest
    return deepest


def accept_exactly(nodes: Sequence[Node], steps: Sequence[list[Guess]]) -> int:
    """Follows the policy from the root, for as long as its next state is a node."""
    indices, index = {node.canvas: index for index, node in enumerate(nodes)}, 0
    while index < len(steps) and (after := nodes[index].canvas.revealing(steps[index])) in indices:
        index = indices[after]
    return index
