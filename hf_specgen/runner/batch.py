"""A batch is a set of sequences that share the passes of a model, together with their KV cache."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.operators import Operators
from ..core.protocols import RoundWork, ScoredTree
from ..core.top_k import argmax_and_top_k
from ..core.tree import MAX_NODES, Tree
from ..hf import generate_call
from ..hf.config import attention_windows, layer_count, position_limit, text_config
from ..hf.int8 import tokens_apart
from ..hf.placement import input_device
from ..hf.view import RealPasses, make_view
from .aux_states import AuxStates
from .capabilities import Unsupported
from .prefix_cache import PrefixCache

APPEND_STEP = 128  # tokens in one pass of `append`


class Nodes(NamedTuple):
    """The part of one sequence's tree that a pass runs."""

    tree: Tree
    new: Sequence[int]  # ascending; each one's ancestors are among these, or ran since the last commit
    logits: int  # how many of the last of them need logits

    @classmethod
    def all(cls, tree: Tree) -> "Nodes":
        return cls(tree, range(len(tree)), len(tree))


@dataclass
class PassOutput:
    logits: Tensor  # [nodes of all sequences, vocabulary]
    rows: dict[int, slice]  # where each sequence is in `logits`
    last_states: Tensor | None = None  # the input of the output head, with the same rows
    aux_states: dict[int, Tensor] = field(default_factory=dict)

    def scored(self, trees: Mapping[int, Tree]) -> dict[int, ScoredTree]:
        """This holds the one device sync of a greedy step."""
        argmax, top_k = argmax_and_top_k(self.logits)
        return {
            key: ScoredTree(
                key,
                trees[key],
                self.logits[rows],
                argmax[rows],
                top_k[rows],
                None if self.last_states is None else self.last_states[rows],
                self.aux_states.get(key),
            )
            for key, rows in self.rows.items()
        }


class Batch(ABC):
    """Call `prefill` and `add`, then `score` and `commit` in turns, and at last `close`.

    A batch is opened for a `generate` call, whose rows are its first sequences, with the keys 0, 1, 2 and so on.
    A sequence's first tree is a lone root: the last token of its prompt.
    """

    branches = True  # whether it takes trees, or only chains
    is_padded = True  # whether a pass costs as much for every sequence as for the one with the largest tree
    replays = False  # whether it runs its rounds as CUDA graphs
    state_bytes = 0  # that a sequence needs beside its keys and values, however long it is
    recording_seconds = 0.0  # the part of the last `score` that went to recording a graph

    def __init__(self, call: generate_call.Call, operators: Operators | None, real: RealPasses | None) -> None:
        self.call, self.model, self.real = call, call.model, real or RealPasses()
        self.operators, self.device = operators or Operators(), input_device(call.model)
        self.in_step: str | None = None  # why its sequences must all gain the same number of tokens, if they must
        self.batch_invariant = False  # whether logits must not depend on the size of the pass, even in their last bit
        self.layer_count, self.layer_passes = layer_count(call.model), 0
        self.hidden_states: list[Any] = []  # for each step of plain decoding, if the call asks for them
        self.vocabulary_size: int = text_config(call.model).vocab_size
        self._position_limit = position_limit(call.model)
        self._added = 0
        self._aux: AuxStates | None = None
        self._views: dict[Any, Any] | None = None if operators is None else {}
        self._prefill_outputs: Any = None  # until the first commit

    def add(self, prompt: list[int], max_length: int) -> int:
        """Returns the new sequence's key."""
        if self._added >= len(self.call.input_ids):
            raise Unsupported(f"{type(self.model).__name__} needs padded passes, which a new sequence cannot join")
        self._added += 1
        return self._added - 1

    def restore(self, key: int, prefixes: PrefixCache) -> int:
        """Take over what is known of a new sequence's prompt, if this kind of batch can. Returns how many tokens."""
        return 0

    def store(self, key: int, tokens: Sequence[int], prefixes: PrefixCache) -> None:
        """Keep this sequence's keys and values for later prompts, if this kind of batch can."""
        return

    def capture_aux_states(self, indices: Sequence[int]) -> None:
        """From now on, collect these of the model's `hidden_states`."""
        self._aux_states().indices = list(indices)

    def capture_last_states(self) -> None:
        """From now on, collect the input of the output head."""
        self._aux_states().last_index = self.layer_count

    def _aux_states(self) -> AuxStates:
        if self._aux is None:
            self._aux = AuxStates(self.model)
            self.model = self._aux.model
        return self._aux

    @contextmanager
    def with_kernels(self, module: Any) -> Iterator[Any]:
        """Gives a drafter's own module the same kernels as the model."""
        if self._views is not None and module not in self._views:
            self._views[module] = make_view(module, self.operators)
        with self.operators.running():
            yield module if self._views is None else self._views[module]

    def view_of(self, model: Any) -> Any:
        """A view of a cheaper copy of the model, for `run_drafts`."""
        return make_view(model, self.operators)

    def run_drafts(self, view: Any, work: Mapping[int, Nodes]) -> PassOutput:
        """One pass of a cheaper copy of the model on this KV cache. The next `score` overwrites the keys it stores."""
        before = self.model, self._aux, self.layer_passes
        self.model, self._aux = view, None
        try:
            return self.run(work)
        finally:
            self.model, self._aux, self.layer_passes = before

    def prefill(self) -> None:
        """Read the call's prompts with Transformers' own code. The first `score` returns the result."""
        self._prefill_with(self.model)

    def _prefill_with(self, model: Any) -> None:
        self.layer_passes += self.layer_count
        with self.operators.running():
            self._prefill_outputs = outputs = generate_call.prefill(self.call.on(model))
        self.vocabulary_size = outputs.logits.shape[-1]

    def unread(self, key: int) -> int:
        """How many tokens of the prompt are still to be read before its last one can be scored."""
        return 0

    def max_nodes(self, key: int) -> int:
        left = self._position_limit - self.length(key)
        return min(left, MAX_NODES) if left > 0 else MAX_NODES  # a model that is past its limit evidently allows that

    def score(
        self, trees: Mapping[int, Tree], chunks: Mapping[int, int] | None = None, work: RoundWork | None = None
    ) -> dict[int, ScoredTree]:
        """One pass over these trees, which also reads so many `unread` tokens of each key in `chunks`.

        `work` matters only to a batch that `replays`.
        """
        if self._prefill_outputs is not None:
            return self._prefill_result().scored(trees)
        return self._score(trees, chunks or {})

    def _score(self, trees: Mapping[int, Tree], chunks: Mapping[int, int]) -> dict[int, ScoredTree]:
        return self.run({key: Nodes.all(tree) for key, tree in trees.items()}).scored(trees)

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        """Keep these nodes in the KV cache, and drop the others that ran since the last commit."""
        outputs, self._prefill_outputs = self._prefill_outputs, None
        if outputs is None:
            self._commit(paths)
            return
        if self.call.returns("hidden_states"):
            self.hidden_states.append(generate_call.hidden_states_of(outputs))
        self._take_over(outputs)  # only now, so that the first token does not wait for it

    def append(self, tokens: Mapping[int, list[int]]) -> None:
        """Run and commit these tokens, whose logits nobody needs. There is a list for every sequence."""
        while any(tokens.values()):
            step = min(APPEND_STEP, *map(self.max_nodes, tokens))
            chains = {key: Tree.chain(own[:step] or [0]) for key, own in tokens.items()}
            self.run({key: Nodes(chain, range(len(chain)), 1) for key, chain in chains.items()})
            self.commit({key: range(len(own[:step])) for key, own in tokens.items()})
            tokens = {key: own[step:] for key, own in tokens.items()}

    def rewind(self, key: int, new_tokens: int) -> None:
        """Go back to when this row of the call had at most so many new tokens. Only `close` may follow for it."""
        raise NotImplementedError(f"The sequences of a {type(self).__name__} advance in step.")

    def prepare_probe(self, trees: Mapping[int, Tree]) -> None:
        """Called before the probe scores these trees, so that a subclass can have its own features checked."""
        return

    @contextmanager
    def _running(self, reads_prompts: bool = False) -> Iterator[None]:
        # A pass that reads prompts holds no drafts, so its size does not depend on timing anyway.
        with self.operators.running(self.batch_invariant and not reads_prompts), tokens_apart(not reads_prompts):
            yield

    def _prefill_result(self) -> PassOutput:
        logits, mask = self._prefill_outputs.logits[:, -1], self.call.attention_mask
        output = PassOutput(logits, {row: slice(row, row + 1) for row in range(len(logits))})
        if self._aux is not None:
            output.last_states = None if self._aux.last is None else self._aux.last[:, -1]
            if (states := self._aux.take()) is not None:
                output.aux_states = dict(enumerate(states))
                if mask is not None and mask.shape[1] >= states.shape[1]:
                    real = mask[:, -states.shape[1] :].to(states.device).bool()
                    output.aux_states = {row: own[real[row]] for row, own in output.aux_states.items()}
        return output

    @abstractmethod
    def length(self, key: int) -> int:
        """How many cached tokens the next pass reads for this sequence."""

    @abstractmethod
    def keys_values(self, key: int, layer: int) -> list[Tensor]:
        """The committed ones that the next token attends to, each [1, heads, tokens, size], for reading only."""

    @abstractmethod
    def run(self, work: Mapping[int, Nodes]) -> PassOutput:
        """One pass. Several can follow each other before a commit, as when a draft model grows a tree."""

    @abstractmethod
    def _take_over(self, outputs: Any) -> None:
        """Go on from the cache that Transformers' prefill has filled."""

    @abstractmethod
    def _commit(self, paths: Mapping[int, Sequence[int]]) -> None: ...

    @abstractmethod
    def remove(self, keys: Collection[int]) -> None:
        """These sequences take part in no further pass."""

    @abstractmethod
    def close(self, sequences: Tensor | None = None) -> Any:
        """Returns the call's own cache. Given the call's result, it holds what plain decoding would leave there.

        Closing a batch again does nothing.
        """


class RectangularBatch(Batch):
    """A batch whose passes have one row for each sequence, padded to the largest tree."""

    _outputs: Any = None  # of the last pass, if the call asks for hidden states

    @property
    def keys(self) -> Sequence[int]:
        """The sequences that every pass must hold, in the order of its rows."""
        return range(len(self.call.input_ids))

    def _visible_part(self, key: int, layer: int, held: Sequence[Tensor], end: int) -> list[Tensor]:
        """`held` are this row's keys and values of the columns just before `end`, with any padding."""
        window, mask = attention_windows(self.model)[layer][1], self.call.attention_mask
        count = min(held[0].shape[2], window - 1) if window else held[0].shape[2]
        held = [states[:, :, states.shape[2] - count :] for states in held]
        if mask is None or (is_real := mask[key, end - count :].bool()).all():
            return list(held)
        is_real = torch.nn.functional.pad(is_real, (0, count - len(is_real)), value=True)
        return [states[:, :, is_real.to(states.device)] for states in held]

    def _rectangular_output(self, outputs: Any, work: Mapping[int, Nodes], logits: int) -> PassOutput:
        """`outputs` end with the logits of the last `logits` columns."""
        width = max(len(nodes.new) for nodes in work.values())
        ends = {key: (row + 1) * logits - width + len(nodes.new) for row, (key, nodes) in enumerate(work.items())}
        rows = {key: slice(end - work[key].logits, end) for key, end in ends.items()}
        output = PassOutput(outputs.logits[:, -logits:].flatten(0, 1), rows)
        if self._aux is not None:
            output.last_states = None if self._aux.last is None else self._aux.last[:, -logits:].flatten(0, 1)
            if (states := self._aux.take()) is not None:
                output.aux_states = dict(zip(work, states[:, -width:], strict=True))
        self._outputs = outputs if self.call.returns("hidden_states") else None
        return output

    def commit(self, paths: Mapping[int, Sequence[int]]) -> None:
        outputs, self._outputs = self._outputs, None
        if outputs is not None:
            self.hidden_states += generate_call.hidden_states_along(outputs, list(paths.values()))
        super().commit(paths)


def logit_columns(work: Mapping[int, Nodes]) -> int:
    """How many of the last columns of a rectangular pass need logits."""
    width = max(len(nodes.new) for nodes in work.values())
    return width - min(len(nodes.new) - nodes.logits for nodes in work.values())
