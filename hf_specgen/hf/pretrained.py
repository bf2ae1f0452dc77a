"""Loading from a folder or the Hub, with errors of one sentence."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError

from ..utils.configs import read_config, too_deep
from ..utils.staging import PENDING, finish_save, saved_file
from ..utils.text import first_sentence

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "subfolder", "trust_remote_code")


def check_hub_options(options: dict[str, Any], *own: str) -> None:
    if unknown := [name for name in options if name not in HUB_OPTIONS]:
        raise TypeError(f"Unknown option {unknown[0]!r}: use one of {', '.join([*own, *HUB_OPTIONS])}.")


def load_model(
    source: str | os.PathLike[str],
    *,
    dtype: Any = "auto",
    device: torch.device | None = None,
    device_map: Any = None,
    quantization_config: Any = None,
    offload_folder: str | None = None,
    with_vision: bool = False,
    masked: bool = False,
    **hub: Any,
) -> Any:
    """Loads a model onto `device`, unless a `device_map` is given.

    With an `offload_folder` and no `device_map`, the layers stay on disk. `with_vision` keeps an image encoder.
    `masked` asks for the head that fills in masks, if the model has one.
    """
    if dtype not in (None, "auto") and not isinstance(
        getattr(torch, dtype, None) if isinstance(dtype, str) else dtype, torch.dtype
    ):
        raise ValueError(f"`dtype` must be 'auto' or a type such as 'bfloat16', not {dtype!r}.")
    hub = _hub_arguments(source, hub)
    config = load_config(source, **hub)
    kind: Any = transformers.AutoModelForCausalLM
    if config.is_encoder_decoder:
        speech = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
        kind = transformers.AutoModelForSpeechSeq2Seq if speech else transformers.AutoModelForSeq2SeqLM
    elif masked and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        kind = transformers.AutoModelForMaskedLM
    elif masked and hub["trust_remote_code"] and (own := getattr(config, "auto_map", None)):
        # Dream names its whole model as `AutoModel`.
        names = ("AutoModelForMaskedLM", "AutoModelForCausalLM")
        kind = getattr(transformers, next((name for name in names if name in own), "AutoModel"))
    elif with_vision and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        kind = transformers.AutoModelForImageTextToText
    if offload_folder is not None and device_map is None:
        device_map = _layers_on_disk(kind, config, device or torch.device("cpu"))
    placing = {"device_map": device_map, "offload_folder": offload_folder}
    if quantization_config is not None:
        placing["quantization_config"] = quantization_config
    if device_map is None and (quantization_config or getattr(config, "quantization_config", None)):
        placing["device_map"], device = device, None  # some quantised models cannot be moved afterwards
    with _explained(source, "weights") as name:
        model, report = kind.from_pretrained(name, dtype=dtype, output_loading_info=True, **placing, **hub)
    # Transformers would initialise them randomly, and the model would silently write poor text.
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name!r} lacks {len(missing)} weights, such as {missing[0]}, so it is not a whole language model."
        )
    return model if device is None or device_map is not None else model.to(device)


def load_config(source: str | os.PathLike[str], **hub: Any) -> Any:
    hub = _hub_arguments(source, hub)
    _check_folder(source, hub)
    with _explained(source, "config.json") as name:
        return transformers.AutoConfig.from_pretrained(name, **hub)


def _layers_on_disk(kind: Any, config: Any, device: torch.device) -> dict[str, Any]:
    with torch.device("meta"):
        skeleton = kind.from_config(config)
    stacks = [name for name, module in skeleton.named_modules() if isinstance(module, torch.nn.ModuleList)]
    # Safetensors takes a device only as a string.
    place = "cpu" if device.type == "cpu" else f"{device.type}:{device.index or 0}"

    def places(name: str, module: torch.nn.Module) -> dict[str, Any]:
        if name in stacks or not any(stack.startswith(f"{name}.".lstrip(".")) for stack in stacks):
            return {name: "disk" if name in stacks else place}
        prefix = f"{name}.".lstrip(".")
        found = {prefix + own: place for own in (*module._parameters, *module._buffers)}
        for own, child in module.named_children():
            found |= places(prefix + own, child)
        return found

    return places("", skeleton)


def load_tokenizer(source: str | os.PathLike[str], **hub: Any) -> Any:
    hub = _hub_arguments(source, hub)
    _check_folder(source, hub)
    with _explained(source, "tokenizer") as name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **hub)
    # Without files, Transformers builds an empty tokenizer from the model's type.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise OSError(f"{name!r} has no tokenizer files: save the tokenizer beside the model.")
    return tokenizer


def file_finder(source: str | os.PathLike[str], **hub: Any) -> Callable[[str], Path | None]:
    """Returns a function that finds a file in a folder or Hub repository. That function gives None on any failure."""
    folder = Path(source).expanduser()
    is_remote = isinstance(source, str) and not folder.exists() and _is_repo_id(source)
    hub = _hub_arguments(source, hub)
    del hub["trust_remote_code"]

    def find(name: str) -> Path | None:
        try:
            if is_remote:
                return Path(hf_hub_download(str(source), name, **hub))
            path = saved_file(folder / (hub.get("subfolder") or ""), name)
            return path if path.is_file() else None
        except (OSError, ValueError):
            return None

    return find


def _hub_arguments(source: str | os.PathLike[str], hub: dict[str, Any]) -> dict[str, Any]:
    """Sets `local_files_only` if the Hub is unreachable, because its client would otherwise retry for half a minute."""
    hub = {"trust_remote_code": False, **hub}
    is_remote = isinstance(source, str) and not os.path.exists(source) and _is_repo_id(source)
    if is_remote and not hub.get("local_files_only"):
        try:
            get_hf_file_metadata(hf_hub_url(str(source), "config.json"), token=False)
        except HfHubHTTPError:  # an HTTP error still shows that the Hub is reachable
            pass
        except Exception:  # the exception types depend on which HTTP library the client uses
            hub["local_files_only"] = True
    return hub


def _check_folder(source: str | os.PathLike[str], hub: dict[str, Any]) -> None:
    """Completes a killed save, and refuses the configs for which Transformers would give a traceback."""
    folder = Path(source).expanduser() / (hub.get("subfolder") or "")
    if (folder / PENDING).is_dir():
        with suppress(OSError):  # the folder may be read-only
            finish_save(folder)
    if (path := folder / "generation_config.json").is_file():
        read_config(path)
    if (path := folder / "config.json").is_file() and not read_config(path):
        raise OSError(f"{str(path)!r} is damaged, so the model could not be loaded: restore the original file.")


@contextmanager
def _explained(source: str | os.PathLike[str], part: str) -> Iterator[str]:
    name = os.path.expanduser(os.fspath(source))
    is_folder = Path(name).is_dir()
    if Path(name).is_file():
        raise NotADirectoryError(f"{name!r} is a file: give the folder that holds the model's config.json.")
    if not is_folder and (not isinstance(source, str) or not _is_repo_id(name)):
        raise FileNotFoundError(f"There is no folder {name!r}: check the path, or give a Hub id such as 'owner/model'.")
    try:
        yield name
    except RecursionError:
        raise too_deep(f"A JSON file of {name!r}") from None
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if isinstance(error, OSError) and not is_folder:
            raise OSError(
                f"{name!r} is not a folder here, and its {part} could not be fetched from the Hub: check the name, "
                "your connection, and `hf auth login` if the model is gated or private."
            ) from error
        raise OSError(
            f"The {part} of {name!r} could not be loaded ({first_sentence(error)}): give a whole, saved language model."
        ) from error


def _is_repo_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True
