"""One text that is being generated."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import Tensor

from ..core.constraint import Constraint
from ..core.protocols import Verifier
from ..core.suffix_array import SuffixArray
from ..core.tree import MAX_NODES
from ..runner.prefix_cache import PrefixCache
from .sampler import Sampler


@dataclass(eq=False)
class Sequence:
    """Its sampler holds its processors, random numbers and stop rule. Sequences that share one advance in step."""

    prompt: list[int]  # without padding; empty if the call was given embeddings
    sampler: Sampler
    verifier: Verifier
    max_depth: int = MAX_NODES  # of its drafts
    encoder_inputs: dict[str, Tensor] | None = None
    prediction: SuffixArray | None = None
    constraints: tuple[Constraint, ...] = ()  # what its drafts may know of its logits processors
    user: Hashable = None  # whose tables its drafter uses
    prefixes: PrefixCache | None = None  # that its prompt is looked up in, and that its text is added to
    # The engine writes the rest.
    cached_tokens: int = field(default=0, init=False)  # of the prompt, which did not have to be read
    key: int = field(default=-1, init=False)
    tokens: list[int] = field(default_factory=list, init=False)  # the new ones, without padding
    root: int = field(default=-1, init=False)  # the newest token, which the model has not seen yet; it can be padding
    finished: bool = field(default=False, init=False)
    error: Exception | None = field(default=None, init=False)  # what ended it, if it failed
