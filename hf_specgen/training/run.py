"""`train`: check the request, gather text, fit the recipe, evaluate and save."""

import copy
import hashlib
import importlib.util
import logging
import math
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, is_initialized

from ..data import Example, read_examples
from ..drafters.echo import choose_exit_layer
from ..loading import generating_model
from ..pretrained import load_model, load_tokenizer
from ..saving import TargetIdentity, check_destination
from ..saving.folder import METHODS
from ..target import Target, layer_count
from .corpus import Corpus, gather_texts, weights_digest
from .distil_exit import DistilExit
from .job import Job
from .layerskip import LayerSkip
from .recipe import Recipe
from .trainer import fit
from .warm_tables import WarmTables

logger = logging.getLogger(__name__)
DEFAULT_TOKENS = 100_000


@dataclass(frozen=True)
class _Request:
    """The settings that decide the result."""

    method: str
    tokens: int
    exit_layer: int | None
    layerskip: bool
    full: bool
    seed: int

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ValueError(f"`method` must be one of {', '.join(METHODS)}, not {self.method!r}.")
        for name, least in (("tokens", 1), ("seed", 0)):
            if type(value := getattr(self, name)) is not int or value < least:
                raise ValueError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")
        if self.method != "echo" and (self.layerskip or self.exit_layer is not None):
            raise ValueError("`layerskip` and `exit_layer` belong to the method echo: leave them out.")
        if self.full and not self.layerskip:
            raise ValueError("`full` says how `layerskip` tunes the model: add that, or leave `full` out.")
        if self.layerskip and not self.full and importlib.util.find_spec("peft") is None:
            raise ValueError("`layerskip` needs peft: run `pip install 'hf_specgen[train]'`, or add `full`.")


def train(
    method: str,
    model: Any,
    output: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    data: str | os.PathLike[str] | None = None,
    minutes: float | None = None,
    tokens: int = DEFAULT_TOKENS,
    exit_layer: int | None = None,
    layerskip: bool = False,
    full: bool = False,
    seed: int = 0,
    overwrite: bool = False,
) -> dict[str, dict[str, float]]:
    """Train a drafter for `model` and save it in `output`. The same call resumes a run that was killed.

    Args:
        method: `"retrieval"` or `"echo"`.
        model: A loaded model, which is not changed; or its folder or Hub id.
        output: The folder for the drafter or, with `layerskip`, for the tuned model.
        tokenizer: By default, the one saved with the model.
        data: A file or a `datasets` id. Without one, the model writes its own text.
        minutes: A time limit. The stages share it, and each does at least one batch.
        tokens: How much text to use.
        exit_layer: For echo, how many layers run early.
        layerskip: For echo, fine-tune the model itself, with LoRA or, given `full`, all of it.
        overwrite: Replace what `output` holds.

    Returns:
        Figures on held-out text, each with its value `"before"` and `"after"`.
    """
    started, folder = monotonic(), Path(output).expanduser()
    request = _Request(method, tokens, exit_layer, bool(layerskip), bool(full), seed)
    if minutes is not None and not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
        raise ValueError(f"`minutes` must be a number above 0, or None for no limit, not {minutes!r}.")
    _check_output(folder, model, overwrite, request.layerskip)
    examples = None if data is None else read_examples(data)
    with torch.inference_mode(False), _accelerate_left_as_found():
        model, accelerator = _placed(model, request.layerskip)
        job = Job(model, _own_tokenizer(model, tokenizer), accelerator, folder, tokens, seed, minutes, started)
        figures = _run(job, request, data, examples, overwrite)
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
    job: Job, request: _Request, data: Any, examples: list[Example] | None, overwrite: bool
) -> dict[str, dict[str, float]]:
    model = job.model
    identity, saved_dtype = TargetIdentity.of(model), model.dtype
    if model.device.type == "cpu" and model.dtype != torch.float32:  # 16-bit gradients are far slower there
        model = copy.deepcopy(model).float()
        job = replace(job, model=model)
    with _frozen(model):
        make_recipe = _recipe_for(request, model, saved_dtype, identity.name)
        settings = {**asdict(request), "model": weights_digest(model), "data": _digest(examples)}
        job.on_main(lambda: job.open_checkpoint(settings, overwrite))
        try:
            corpus = Corpus.of(gather_texts(job, examples))
        except ValueError:  # the data must change, so there is nothing to resume
            job.drop_checkpoint()
            raise
        recipe = make_recipe(job, corpus)
        before = job.on_main(lambda: recipe.evaluate(is_trained=False))
        fit(job, recipe)

        def finish() -> dict[str, dict[str, float]]:
            after = recipe.evaluate(is_trained=True)
            figures = {name: {"before": before[name], "after": after[name]} for name in after}
            training = {
                "command": _command(request, identity.name, job.output, data, job.minutes),
                "tokens": recipe.tokens,
                "text": "text that the model wrote itself" if data is None else "the data named below",
                "processes": job.accelerator.num_processes,
                "held_out": figures,
            }
            recipe.save(training, overwrite)
            job.drop_checkpoint()
            return figures

        return job.on_main(finish)


def _check_output(folder: Path, model: Any, overwrite: bool, saves_model: bool) -> None:
    source = model if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")
    if source and Path(source).expanduser().resolve() == folder.resolve():
        raise ValueError(f"{str(folder)!r} is the model's own folder: choose another `output`.")
    check_destination(folder, overwrite, saves_model)


def _placed(model: Any, has_idle_parameters: bool) -> tuple[Any, Accelerator]:
    """A loaded model stays where it is. One that is loaded here goes to its process's device."""
    is_name = isinstance(model, str | os.PathLike)
    loaded = load_model(model) if is_name else generating_model(model)
    if loaded is None:
        raise TypeError(f"`model` must be a language model, its folder or its Hub id, not a {type(model).__name__}.")
    if loaded.config.is_encoder_decoder:
        raise ValueError("Training needs a decoder-only model: use the untrained retrieval drafter with this one.")
    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available() if is_name else loaded.device.type == "cpu",
        device_placement=False,
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=has_idle_parameters)],
    )
    return (loaded.to(accelerator.device) if is_name else loaded), accelerator


@contextmanager
def _accelerate_left_as_found() -> Iterator[None]:
    """Its state is global, and would refuse the settings of the caller's next `Accelerator`."""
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


def _recipe_for(request: _Request, model: Any, dtype: torch.dtype, name: str) -> Callable[[Job, Corpus], Recipe]:
    if request.method == "retrieval":
        return WarmTables
    exit_layer = choose_exit_layer(model, request.exit_layer)
    if request.exit_layer is None and not request.layerskip and not hasattr(model.config, "echo_exit_layer"):
        exit_layer = max(1, layer_count(model) * 3 // 4)  # a frozen model has decided little before that
    if exit_layer >= layer_count(model):
        raise ValueError(f"`exit_layer` must leave some of the model's {layer_count(model)} layers to run late.")
    if not Target(model).can_split(exit_layer):
        raise ValueError(f"The layers of this {type(model).__name__} cannot run apart: train retrieval instead.")
    if request.layerskip:
        if any(hasattr(module, "base_layer") for module in model.modules()):
            raise ValueError("`layerskip` needs a model without PEFT adapters: call `merge_and_unload()` first.")
        try:
            model.generation_config.validate(strict=True)
        except ValueError as error:
            raise ValueError(
                "The tuned model could not be saved, since its `generation_config` is not valid: "
                "mend what `model.generation_config.validate(strict=True)` names."
            ) from error
        return partial(LayerSkip, exit_layer=exit_layer, full=request.full, dtype=dtype, base=name)
    return partial(DistilExit, exit_layer=exit_layer)


def _digest(examples: list[Example] | None) -> str | None:
    if examples is None:
        return None
    return hashlib.sha256(repr([(one.messages, one.text) for one in examples]).encode()).hexdigest()


def _command(request: _Request, model: str, output: Path, data: Any, minutes: float | None) -> str:
    """Without folders, which may name their owner."""
    words = ["hf-specgen", "train", request.method, "--model", model or "MODEL", "--output", output.resolve().name]
    source = data and (Path(data).name if Path(data).expanduser().exists() else data)
    values = {"data": source, "minutes": minutes, "tokens": request.tokens, "exit-layer": request.exit_layer}
    for name, value in {**values, "seed": request.seed or None}.items():
        words += [] if value is None else [f"--{name}", str(value)]
    return shlex.join(words + ["--layerskip"] * request.layerskip + ["--full"] * request.full)
