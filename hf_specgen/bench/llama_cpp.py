"""Runs llama.cpp for comparison, with the same prompt tokens, thread count and timing as the other methods."""

from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from ..hf.config import token_set
from .measure import Measurement

BUILD = 'CMAKE_ARGS="-DGGML_NATIVE=ON" pip install --no-binary llama-cpp-python llama-cpp-python'


def check_files(paths: list[Path]) -> None:
    """Checks the GGUF files and the library, so that a mistake is reported before any model is loaded."""
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {str(path)!r}: give the model as a GGUF file.")
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ValueError(f"{str(path)!r} is not a GGUF file: make one with llama.cpp's convert_hf_to_gguf.py.")
    if paths:
        _library()


def _library() -> Any:
    try:
        import llama_cpp
    except ImportError as error:
        raise ValueError(f"`--llama-cpp` needs llama-cpp-python, built for this machine: {BUILD}") from error
    return llama_cpp


class LlamaCpp:
    def __init__(self, path: Path, model: Any, context: int, on_cpu: bool) -> None:
        threads, self._ends = torch.get_num_threads(), token_set(model.generation_config.eos_token_id)
        self._llama = _library().Llama(
            str(path),
            n_ctx=context,
            n_threads=threads,
            n_threads_batch=threads,
            n_gpu_layers=0 if on_cpu else -1,
            flash_attn=True,
            verbose=False,
        )
        if (size := self._llama.n_vocab()) != model.config.get_text_config().vocab_size:
            raise ValueError(f"{str(path)!r} has {size} tokens, so it is another model: convert the one in `--model`.")

    def measure(self, arguments: dict[str, Any], seed: int) -> Measurement:
        (prompt,) = arguments["input_ids"].tolist()
        answer: list[int] = []
        self._llama.reset()  # otherwise it would reuse the last prompt's KV cache, which no other method does
        self._llama.set_seed(seed % 2**32)
        sampling = {"temp": arguments.get("temperature", 0.0), "top_p": 1.0, "min_p": 0.0, "top_k": 50}
        start = first_token = perf_counter()
        for token in self._llama.generate(prompt, repeat_penalty=1.0, **sampling):
            if not answer:
                first_token = perf_counter()
            answer.append(int(token))
            if token in self._ends or len(answer) == arguments["max_new_tokens"]:
                break
        return Measurement([answer], len(answer), first_token - start, perf_counter() - start, None, [])
