"""Which kind of batch a call gets: the fastest that its settings allow and that passes the probe."""

from collections.abc import Callable

from ..hf import generate_call
from ..hf.generate_call import NO_REMEDY, Call
from . import capabilities
from .batch import Batch
from .capabilities import Unsupported
from .chain_batch import ChainBatch
from .flat_batch import FlatBatch
from .hybrid import HybridBatch
from .padded_batch import PaddedBatch
from .setup import Setup
from .static_batch import StaticBatch


def choose_kind(
    call: Call,
    setup: Setup,
    passes_probe: Callable[[type[Batch], Call], bool],
    replays: Callable[[], bool],
    allow_flat: bool,
) -> type[Batch]:
    """Raises `Unsupported` if no kind is right."""
    if not len(call.input_ids):
        return HybridBatch if capabilities.is_hybrid(call) else FlatBatch
    capabilities.check_call(call)

    def is_flat(kind: type[Batch]) -> bool:
        return _allows_flat(call, setup) and passes_probe(kind, call)

    def is_replayed() -> bool:
        """Our own graphs take the place of the compiler's, unless the user has said how to compile."""
        return call.config.compile_config is None and _allows_flat(call, setup) and replays() and is_flat(FlatBatch)

    if capabilities.is_hybrid(call):
        if allow_flat and capabilities.allows_trees(call) and is_flat(HybridBatch):
            return HybridBatch
    elif capabilities.allows_trees(call):
        if _compiles(call, setup) and not is_replayed() and passes_probe(StaticBatch, call):
            return StaticBatch
        if allow_flat and is_flat(FlatBatch):
            return FlatBatch
        if passes_probe(PaddedBatch, call):
            return PaddedBatch
    capabilities.check_rewinds(call)
    if passes_probe(ChainBatch, call):
        return ChainBatch
    raise Unsupported(
        f"{type(call.model).__name__} does not give its plain logits when drafts are scored and dropped: {NO_REMEDY}"
    )


def _compiles(call: Call, setup: Setup) -> bool:
    compiles = setup.compiled or (setup.viewable and generate_call.compile_options(call) is not None)
    return compiles and not call.returns("hidden_states")


def _allows_flat(call: Call, setup: Setup) -> bool:
    """The hidden states that a call returns have one row for each sequence."""
    return (
        setup.viewable
        and not setup.compiled
        and not call.returns("hidden_states")
        and capabilities.left_padding(call) is not None
    )
