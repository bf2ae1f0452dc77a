"""The wrapper on `generate`, which sends calls with our drafters to our engine."""

import functools
import inspect
import sys
import warnings
from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.utils import ModelOutput

from ..core.stats import Speculation
from ..core.suffix_array import SuffixArray
from ..drafters.base import Drafter
from ..engine import Engine
from ..hf import generate_call
from ..hf.config import layer_count
from ..hf.current_call import in_call
from ..runner import Unsupported
from ..verifiers import Verifier, resolve_verifier
from .attachment import drafter_for_call
from .engines import check_verifier, open_engine
from .predictions import Predictions, count_prediction
from .rows import Rows

_PARAMETERS = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
_DRAFTER_POSITION = _PARAMETERS.index("assistant_model")


class FallbackWarning(UserWarning):
    """A call with a drafter ran as plain `generate`."""


def install_hook() -> None:
    """It has to be on the class: `model.generate(..., assistant_model=load_drafter(model))` looks
    `generate` up before `load_drafter` runs."""
    plain = GenerationMixin.generate
    if getattr(plain, "hf_specgen_hook", False):
        return

    @functools.wraps(plain)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        with in_call():
            return dispatch(self, args, kwargs)

    def dispatch(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assistant = args[_DRAFTER_POSITION] if len(args) > _DRAFTER_POSITION else kwargs.get("assistant_model")
        if (drafter := drafter_for_call(self, assistant)) is None and assistant is not False:
            return plain(self, *args, **kwargs)
        arguments = dict(**dict(zip(_PARAMETERS, args, strict=False)), **kwargs)
        arguments.pop("assistant_model", None)
        if drafter is None or getattr(arguments.get("generation_config"), "is_assistant", False):  # it drafts itself
            arguments.pop("prediction", None)
            return plain(self, **arguments)
        return generate_with(drafter, self, arguments, Speculation())

    generate.hf_specgen_hook = True  # type: ignore[attr-defined]
    GenerationMixin.generate = generate  # type: ignore[method-assign]


def generate_with(drafter: Drafter, model: Any, arguments: dict[str, Any], stats: Speculation) -> Any:
    drafter.check_target(model)
    verifier = resolve_verifier(arguments.pop("verifier", None), generate_call.ensemble_weight(model, arguments))
    predictions = Predictions(arguments.pop("prediction", None), model.config, arguments.get("tokenizer"))
    generate_call.undo_assistant_changes(model, arguments)

    def note_fallback(reason: str) -> None:
        stats.fallback = reason
        warn_of_fallback(drafter, reason)

    def decode(call: generate_call.Call) -> Any:
        rule = verifier.for_call(call, stats)
        predicted = predictions.by_row(len(call.input_ids), call.config.num_return_sequences or 1)
        try:
            check_verifier(rule, model, drafter)
            engine = open_engine(model, drafter, call)
        except Unsupported as obstacle:
            reason = str(obstacle)
        else:
            try:
                return _run(call, engine, rule, predicted, stats)
            finally:
                engine.batch.real.store_on_model()
        note_fallback(
            reason
        )  # outside the handler, so that an error of the plain call does not seem to follow from ours
        output = generate_call.decode_plainly(call)
        _count_plain_steps(stats, model, output, call.input_ids.shape[1])
        return output

    if reason := generate_call.other_decoding_method(model, arguments):
        note_fallback(reason)
        output = GenerationMixin.generate(model, assistant_model=False, **arguments)
        _count_plain_steps(stats, model, output, generate_call.prompt_length(model, arguments))
    else:
        output = generate_call.generate_through(decode, model, arguments)
    drafter.count(stats)
    if isinstance(output, ModelOutput):
        output.speculation = stats
    return output


def _run(
    call: generate_call.Call,
    engine: Engine,
    verifier: Verifier,
    predictions: list[SuffixArray | None],
    stats: Speculation,
) -> Any:
    """Add the call's rows to the engine, and step it until they have all ended."""
    batch = engine.batch
    with engine:
        if verifier.draft_sampling is not None and verifier.draft_sampling.needs_hidden_states:
            batch.capture_last_states()
        batch.prefill()
        rows = Rows(call, engine, verifier, predictions)
        for one in rows.run():
            stats.record(one)
        sequences = rows.result()
        cache = batch.close(sequences)
    stats.lossless, stats.layer_passes, stats.in_step = verifier.lossless, batch.layer_passes, rows.in_step
    for row in rows.sequences:
        if row.prediction is not None:
            count_prediction(stats, row.prediction, row.tokens)
    if call.streamer is not None:
        call.streamer.end()
    sampler = rows.sequences[0].sampler  # scores and logits are only kept when all rows share it
    return generate_call.build_output(call, sequences, sampler.scores, sampler.logits, batch.hidden_states, cache)


def warn_of_fallback(drafter: Drafter[Any], reason: str) -> None:
    if drafter.first_fallback_for(reason):
        warnings.warn(f"Generating without speculation: {reason}.", FallbackWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """The `stacklevel` of the user's own line, which lies beyond frames of several libraries."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in ("hf_specgen", "transformers", "torch"):
        level, frame = level + 1, frame.f_back
    return level


def _count_plain_steps(stats: Speculation, model: Any, output: Any, prompt_length: int) -> None:
    sequences = getattr(output, "sequences", output)
    if isinstance(sequences, Tensor) and sequences.ndim == 2:
        stats.passes = sequences.shape[1] - prompt_length
        stats.tokens = stats.passes * len(sequences)
        stats.layer_passes = stats.passes * layer_count(model)
