"""The source "auto": the fastest drafter that needs no download."""

import logging
from typing import Any

import torch

from ..checkpoints.published.mtp import layout_in, own_checkpoint, read_mtp
from ..drafters.base import Drafter, Settings
from ..drafters.mtp import MtpDrafter
from ..drafters.retrieval import RetrievalDrafter
from ..drafters.retrieval.drafter import DEFAULT_CAPACITY
from ..drafters.self_draft import SelfDrafter
from ..hf.ranks import Ranks
from ..utils import disk_cache

logger = logging.getLogger(__name__)
DEAREST_STEP = 0.6  # of a pass of the model: beyond that, the copy gains too little to be worth its memory


def choose_drafter(model: Any, settings: Settings, **options: Any) -> Drafter[Any]:
    SelfDrafter.check_options(**options)
    retrieval = {"retrieval": True} | {name: value for name, value in options.items() if name != "bits"}
    if "bits" not in options and (head := _own_head(model, settings, retrieval)) is not None:
        logger.info("The source 'auto' chose 'mtp', the head in the model's own checkpoint.")
        return head
    try:
        if Ranks.of(model).are_several:
            raise ValueError("The model is split over several processes.")
        drafter = SelfDrafter(model, settings, **options)
        obstacle = _obstacle(model, drafter)
    except ValueError as error:  # it is quantised already, there is no room, or bitsandbytes is missing
        obstacle = str(error)
    if obstacle is None:
        logger.info("The source 'auto' chose 'self', a %d-bit copy of the model.", drafter.bits)
        return drafter
    logger.info("The source 'auto' chose 'retrieval'. %s", obstacle)
    return RetrievalDrafter(model, settings, capacity=options.get("capacity") or DEFAULT_CAPACITY)


def _own_head(model: Any, settings: Settings, retrieval: dict[str, Any]) -> MtpDrafter | None:
    if settings.budget == 1 or Ranks.of(model).are_several:
        return None
    try:
        if layout_in(checkpoint := own_checkpoint(model, local_files_only=True), model) is None:
            return None
        return MtpDrafter(model, settings, read_mtp(checkpoint, model), **retrieval)
    except (ValueError, OSError, torch.OutOfMemoryError) as error:
        logger.warning("The model's multi-token-prediction head cannot draft. %s", error)
        return None


def _obstacle(model: Any, drafter: SelfDrafter) -> str | None:
    if model.config.is_encoder_decoder or drafter.settings.budget == 1:
        return "A low-bit copy cannot be timed on an encoder-decoder model, and makes no drafts with `budget=1`."
    if reason := (runner := drafter.runner_for(model)).warm_up(timed=False):
        return f"The model runs plain for now: {reason}."
    if runner.replays():
        return "The model's passes replay as CUDA graphs, and the steps of a low-bit copy would not."
    drafter.check_room(model)
    key = [model.config.to_json_string(), runner.setup, drafter.bits]
    cost = disk_cache.remembered("self", key, lambda: drafter.relative_cost(model), valid=lambda stored: stored > 0)
    if cost > DEAREST_STEP:
        return f"A step of a {drafter.bits}-bit copy takes {cost:.0%} of a pass of the model."
    return None
