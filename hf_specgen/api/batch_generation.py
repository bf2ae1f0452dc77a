"""The wrapper on `generate_batch`, which sends calls with our drafters to our engine."""

import copy
import functools
import inspect
import logging
import operator
from time import perf_counter
from typing import Any

from huggingface_hub.utils import tqdm
from transformers import GenerationMixin
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus

from ..drafters.base import Drafter
from ..runner import Unsupported
from ..verifiers import resolve_verifier
from .attachment import drafter_for_call
from .batcher import Batcher, Request
from .engines import check_ranks
from .generation import warn_of_fallback
from .logprobs import LogprobRecorder
from .predictions import Predictions

logger = logging.getLogger(__name__)
QUIET_SECONDS = 3.0  # before a progress bar appears unasked


def install_hook() -> None:
    plain = GenerationMixin.generate_batch
    if getattr(plain, "hf_specgen_hook", False):
        return
    signature = inspect.signature(plain)

    @functools.wraps(plain)
    def generate_batch(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (drafter := drafter_for_call(self, kwargs.get("assistant_model"))) is None:
            return plain(self, *args, **kwargs)
        arguments = signature.bind(self, *args, **kwargs).arguments
        try:
            return _generate_batch(drafter, self, arguments | arguments.get("kwargs", {}))
        except Unsupported as obstacle:
            reason = str(obstacle)
        warn_of_fallback(drafter, reason)
        return plain(self, *args, **kwargs)

    generate_batch.hf_specgen_hook = True  # type: ignore[attr-defined]
    GenerationMixin.generate_batch = generate_batch  # type: ignore[method-assign]


def _generate_batch(drafter: Drafter[Any], model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    drafter.check_target(model)
    prompts, options = _checked_prompts(arguments["inputs"]), arguments.get("continuous_batching_config")
    config = _generation_config(model, arguments.get("generation_config"))
    copies, config.num_return_sequences = config.num_return_sequences or 1, 1
    predictions = Predictions(arguments.get("prediction"), model.config, arguments.get("tokenizer")).by_row(
        len(prompts), 1
    )
    own = {"tokenizer": arguments.get("tokenizer")}
    verifier = resolve_verifier(arguments.get("verifier"), config.assistant_ensemble_weight)
    if config.do_sample:
        check_ranks(verifier, model)
    if not prompts:
        return {}
    requests: dict[str, Request] = {}
    seed, recorders = getattr(options, "seed", None), {}
    with Batcher(
        model, drafter, most_running=getattr(options, "max_requests_per_batch", None), verifier=verifier
    ) as batcher:
        for index, (prompt, prediction) in enumerate(zip(prompts, predictions, strict=True)):
            length = batcher.answer_length(prompt, arguments.get("max_new_tokens") or config.max_new_tokens)
            for name in [*(f"req_{index}__child#{child}" for child in range(copies - 1)), f"req_{index}"]:
                own_seed = None if seed is None else seed + len(requests)
                request = requests[name] = Request(prompt, length, config, own_seed, prediction, arguments=own)
                if getattr(options, "return_logprobs", False):
                    recorders[request] = LogprobRecorder()
                    request.wrap = functools.partial(_ending_with, recorders[request])
        start, times = perf_counter(), _run(batcher, list(requests.values()), arguments.get("progress_bar"))
    return {
        name: GenerationOutput(
            request_id=name,
            prompt_ids=request.prompt,
            generated_tokens=request.tokens,
            logprobs=[one.chosen for one in recorders[request].of(request.tokens)] if recorders else [],
            error=request.error and str(request.error),  # type: ignore[arg-type]
            status=RequestStatus.FAILED if request.error else RequestStatus.FINISHED,
            created_time=start,
            lifespan=(request.start_time, max(times[request], default=request.start_time)),
            timestamps=times[request] if arguments.get("record_timestamps") else None,
        )
        for name, request in requests.items()
    }


def _checked_prompts(inputs: Any) -> list[list[int]]:
    try:
        return [[operator.index(token) for token in prompt] for prompt in inputs]
    except TypeError:
        raise TypeError("`inputs` must be a list of lists of token ids: pass `tokenizer(texts).input_ids`.") from None


def _generation_config(model: Any, given: Any) -> Any:
    """As in Transformers' own method, a given one replaces the model's, and top-k has no default."""
    config = copy.deepcopy(model.generation_config if given is None else given)
    if config.eos_token_id is None:
        config.eos_token_id = getattr(model.config, "eos_token_id", None)
    if config.do_sample and config.top_k is None:
        config.top_k = 0
    return config


def _ending_with(last: Any, processors: list[Any]) -> list[Any]:
    return [*processors, last]


def _run(batcher: Batcher, requests: list[Request], shows_bar: bool | None) -> dict[Request, list[float]]:
    """Returns the time of each token."""
    batcher.waiting.extend(requests)
    times: dict[Request, list[float]] = {request: [] for request in requests}
    delay = QUIET_SECONDS * (shows_bar is None)
    with tqdm(total=len(requests), unit="request", disable=shows_bar is False, delay=delay, miniters=0) as bar:
        while not batcher.is_idle:
            changed = batcher.step()
            for request in changed:
                times[request] += [perf_counter()] * (len(request.tokens) - len(times[request]))
            bar.update(sum(request.is_finished for request in changed))
    if failed := [request.error for request in requests if request.error is not None]:
        logger.error(
            "%d of %d requests failed, and hold their `error`. The first: %s", len(failed), len(requests), failed[0]
        )
    return times
