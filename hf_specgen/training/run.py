"""`train`: check the request, gather text, fit the recipe, evaluate and save."""

import copy
import hashlib
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, is_initialized

from ..api.tasks import reward_name
from ..checkpoints import TargetIdentity, check_destination
from ..drafters.echo import LAYERSKIP_MARK
from ..hf.config import position_limit
from ..hf.placement import generating_model
from ..hf.pretrained import load_model, load_tokenizer
from ..utils.data import Example, read_examples
from .checkpoint import RUN_MARK, TrainingCheckpoint
from .corpus import Corpus, gather_texts, weights_digest
from .ensemble_request import checked_goal, ensemble_recipe
from .job import Job
from .precision import has_fast_bfloat16
from .recipe import Recipe
from .request import DEFAULT_TOKENS, MAX_LENGTH, WRITTEN_ANSWER_TOKENS, MakeRecipe, TrainingRequest, public_name
from .trackers import LOGS, checked_trackers, tracked
from .trainer import evaluate, fit
from .tuned_model import check_can_save

logger = logging.getLogger(__name__)


def train(
    method: str,
    model: Any,
    output: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    data: Any = None,
    minutes: float | None = None,
    tokens: int | None = None,
    exit_layer: int | None = None,
    layerskip: bool = False,
    full: bool = False,
    layers: int | None = None,
    block_size: int | None = None,
    draft_vocabulary: int | None = None,
    head: str | None = None,
    dflash: str | os.PathLike[str] | None = None,
    drafter: Any = None,
    reward: str | Callable[[str, str], float] | None = None,
    acceptance: float | None = None,
    divergence: float | None = None,
    answer_tokens: int | None = None,
    draft_steps: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    epochs: float | None = None,
    max_length: int | None = None,
    report_to: str | Sequence[str] | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, dict[str, float]]:
    """Train a drafter for `model` and save it in `output`. The same call resumes a run that was killed.

    Args:
        method: `"retrieval"`, `"echo"`, `"dflash"`, `"eagle3"`, `"specblock"`, `"hspec"`, `"flexdraft"`, `"dels"`
            for a local head, or `"diversed"` for an ensemble head.
        model: A loaded model, which is not changed; or its folder or Hub id.
        output: The folder for the drafter or, with `layerskip`, for the tuned model.
        tokenizer: By default, the one saved with the model.
        data: A file, a data set's id, a `datasets.Dataset` or a list of records. Without it, the model writes
            its own text.
        minutes: A time limit. It is divided among the stages, each of which runs at least one batch.
        tokens: How much text to use.
        exit_layer: For echo, how many layers run before the early exit.
        layerskip: For echo, fine-tune the model itself, with LoRA or, if `full` is set, in all its weights.
        layers, block_size, draft_vocabulary: The sizes of a block drafter. The last is also for eagle3.
        draft_steps: For eagle3, how many drafts in a row it is trained on.
        head: For dels, `"gru"` or `"markov"`.
        dflash: A DFlash drafter. dflash starts from its weights, and dels tunes alpha and beta with it.
        drafter: For diversed, the `source` of the drafter whose drafts the head will weigh.
        reward: For diversed, `"exact"`, `"rouge"`, or a function of the model's text and the answer in `data`.
        acceptance: With a reward, the weight of the acceptance rate, which is added to the reward.
        divergence: Without a reward, the limit on the mixture's KL divergence from the model, in nats per token.
        answer_tokens: The most tokens in an answer that the model writes.
        lr, epochs: The peak learning rate, and the number of passes over the text. Each recipe has its defaults.
        batch_size: The texts in one step, over all processes. Gradients are accumulated if they are many.
        max_length: The most tokens in a text.
        report_to: One or more of accelerate's trackers, such as `"tensorboard"` or `"wandb"`.
        overwrite: Replace what `output` holds.

    Returns:
        Figures on held-out text, each with its value `"before"` and `"after"`.
    """
    started, folder = monotonic(), Path(output).expanduser()
    tokens = DEFAULT_TOKENS.get(str(method), 0) if tokens is None else tokens
    dflash = os.fspath(dflash) if isinstance(dflash, os.PathLike) else dflash
    request = TrainingRequest(
        method=method,
        tokens=tokens,
        seed=seed,
        exit_layer=exit_layer,
        layerskip=bool(layerskip),
        full=bool(full),
        layers=layers,
        block_size=block_size,
        draft_vocabulary=draft_vocabulary,
        head=head,
        dflash=dflash,
        drafter=_name_of(drafter),
        reward=None if reward is None else reward_name(reward),
        acceptance=acceptance,
        divergence=divergence,
        answer_tokens=answer_tokens,
        draft_steps=draft_steps,
        lr=lr,
        batch_size=batch_size,
        epochs=epochs,
        max_length=max_length,
    )
    ensemble = None
    if method == "diversed":
        goal = checked_goal(reward, acceptance, divergence, answer_tokens, data is not None)
        ensemble = partial(ensemble_recipe, source=drafter, goal=goal)
    if minutes is not None and not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise ValueError(f"`minutes` must be a number above 0, or None for no limit, not {minutes!r}.")
    trackers = checked_trackers(report_to)
    _check_output(folder, model, request, overwrite)
    examples = None if data is None else read_examples(data)
    with torch.inference_mode(False), _accelerate_left_as_found():
        model, accelerator = _placed(model, request.layerskip, trackers, folder)
        if batch_size and batch_size % (processes := accelerator.num_processes):
            raise ValueError(f"The {processes} processes share `batch_size`: make it a multiple of {processes}.")
        lengths = min(max_length or MAX_LENGTH, position_limit(model)), answer_tokens or WRITTEN_ANSWER_TOKENS
        tokenizer = _own_tokenizer(model, tokenizer)
        job = Job(
            model, tokenizer, accelerator, folder, tokens, seed, minutes, started, *lengths, lr, batch_size, epochs
        )
        figures = _run(job, request, ensemble, data, examples, overwrite)
        if layerskip and accelerator.is_main_process:
            logger.warning(
                "%s holds a changed model: it writes other text than the original, and may be worse.", folder
            )
    return figures


def _own_tokenizer(model: Any, tokenizer: Any) -> Any:
    if tokenizer is None and not model.name_or_path:
        raise ValueError("This model was not loaded by name, so its tokenizer is unknown: pass `tokenizer`.")
    return load_tokenizer(model.name_or_path) if tokenizer is None else tokenizer


def _run(
    job: Job, request: TrainingRequest, ensemble: Any, data: Any, examples: list[Example] | None, overwrite: bool
) -> dict[str, dict[str, float]]:
    model = job.model
    identity, saved_dtype = TargetIdentity.of(model), model.dtype
    is_fast = model.dtype == torch.float32 or (model.dtype == torch.bfloat16 and has_fast_bfloat16(model.device))
    if model.device.type == "cpu" and not is_fast:
        model = copy.deepcopy(model).float()
        job = replace(job, model=model)
    with _frozen(model):
        make_recipe = ensemble(model) if ensemble else _on_texts(request.recipe_for(model, saved_dtype, identity.name))
        settings = {**asdict(request), "model": weights_digest(model), "data": _digest(examples)}
        run = job.on_main(lambda: job.checkpoint.open(settings, overwrite))
        try:
            if request.layerskip:
                job.on_main(lambda: check_can_save(job, saved_dtype))
            recipe = make_recipe(job, examples)
        except (ValueError, FileExistsError):  # the request cannot be met, so its checkpoint must not block another
            if job.accelerator.is_main_process and not job.checkpoint.has_trained:
                job.checkpoint.drop()
            raise
        with tracked(job, asdict(request)):
            before = evaluate(job, recipe, is_trained=False)
            fit(job, recipe)
            after = evaluate(job, recipe, is_trained=True)
            job.accelerator.log({f"held-out {name}": value for name, value in after.items()}, step=recipe.steps)

        def finish() -> dict[str, dict[str, float]]:
            figures = {name: {"before": before[name], "after": after[name]} for name in after}
            training = {
                "command": request.command(identity.name, job.output, data, job.minutes),
                "tokens": recipe.tokens,
                "text": "text that the model wrote itself" if data is None else "the data named below",
                "processes": job.accelerator.num_processes,
                "held_out": figures,
                RUN_MARK: run,
                **({"draft_model": public_name(partner)} if (partner := request.dflash or request.drafter) else {}),
            }
            recipe.save(training, overwrite or job.checkpoint.made_the_output())
            job.checkpoint.drop()
            return figures

        return job.on_main(finish)


def _on_texts(make: MakeRecipe) -> Callable[[Job, list[Example] | None], Recipe]:
    return lambda job, examples: make(job, Corpus.of(gather_texts(job, examples)))


def _name_of(drafter: Any) -> str | None:
    if drafter is None or isinstance(drafter, str | os.PathLike):
        return None if drafter is None else os.fspath(drafter)
    return getattr(drafter, "name_or_path", "") or "DRAFTER"


def _check_output(folder: Path, model: Any, request: TrainingRequest, overwrite: bool) -> None:
    name = model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")
    for owner, source in (
        ("the model", name),
        ("the DFlash drafter", request.dflash),
        ("the drafter", request.drafter),
    ):
        if source and Path(source).expanduser().resolve() == folder.resolve():
            raise ValueError(f"{str(folder)!r} is {owner}'s own folder: choose another `output`.")
    overwrite = overwrite or TrainingCheckpoint(folder).made_the_output()
    check_destination(folder, overwrite, LAYERSKIP_MARK if request.layerskip else None)


def _placed(model: Any, has_idle_parameters: bool, trackers: Any, output: Path) -> tuple[Any, Accelerator]:
    """A model that is already loaded stays on its device. One given by name is loaded onto this process's device."""
    is_name = isinstance(model, str | os.PathLike)
    loaded = load_model(model) if is_name else generating_model(model)
    if loaded is None:
        raise TypeError(f"`model` must be a language model, its folder or its Hub id, not a {type(model).__name__}.")
    if loaded.config.is_encoder_decoder:
        raise ValueError("Training needs a decoder-only model: use the untrained retrieval drafter with this one.")
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available() if is_name else loaded.device.type == "cpu",
        device_placement=False,
        log_with=trackers or None,
        project_dir=output / LOGS,
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=has_idle_parameters)],
    )
    return (loaded.to(accelerator.device) if is_name else loaded), accelerator


@contextmanager
def _accelerate_left_as_found() -> Iterator[None]:
    """Resets accelerate's global state afterwards, which could conflict with the caller's next `Accelerator`."""
    was_set_up = is_initialized()
    try:
        yield
    finally:
        if not was_set_up and not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            AcceleratorState._reset_state(reset_partial_state=True)


@contextmanager
def _frozen(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    wants_gradients = [weight for weight in model.parameters() if weight.requires_grad]
    model.eval().requires_grad_(False)
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
        for weight in wants_gradients:
            weight.requires_grad_(True)


def _digest(examples: list[Example] | None) -> str | None:
    if examples is None:
        return None
    digest = hashlib.sha256(b"[")  # of the `repr` of a list of them, which would be large
    for index, one in enumerate(examples):
        digest.update(f"{', ' * (index > 0)}{(one.messages, one.text)!r}".encode())
    digest.update(b"]")
    return digest.hexdigest()
