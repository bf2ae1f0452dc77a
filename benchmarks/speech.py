"""Passes of Whisper's decoder and seconds, under Transformers' assisted generation and under ours.

python -m benchmarks.speech RECORDING...
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path
from time import perf_counter

import torch
import transformers
from transformers.pipelines.audio_utils import ffmpeg_read

import hf_specgen

MODEL, DRAFT_MODEL = "openai/whisper-small", "openai/whisper-tiny"


def main(recordings: list[str]) -> None:
    model, tiny = map(transformers.AutoModelForSpeechSeq2Seq.from_pretrained, (MODEL, DRAFT_MODEL))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(MODEL)
    assistants = {
        "plain": None,
        "Transformers": tiny,
        "ours": hf_specgen.load_drafter(model, tiny),
        "ours, 20 drafts as in Transformers": hf_specgen.load_drafter(model, tiny, budget=21),
        "ours, budget=32": hf_specgen.load_drafter(model, tiny, budget=32),
    }
    passes: Counter[str] = Counter()
    seconds: defaultdict[str, float] = defaultdict(float)
    tokens, plain = 0, torch.empty(0)

    def count(*_: object) -> None:
        passes[name] += 1

    model.proj_out.register_forward_hook(count)
    for index, path in enumerate([recordings[0], *recordings]):  # the first call warms up
        if index == 1:
            passes, seconds, tokens = Counter(), defaultdict(float), 0
        inputs = extractor(ffmpeg_read(Path(path).read_bytes(), 16000), sampling_rate=16000, return_tensors="pt")
        for name, assistant in assistants.items():
            start = perf_counter()
            text = model.generate(**inputs, language="en", **({"assistant_model": assistant} if assistant else {}))
            seconds[name] += perf_counter() - start
            plain = text if assistant is None else plain
            assert name == "Transformers" or text.equal(plain)
        tokens += plain.shape[1]
    for name in assistants:
        print(f"{name}: {passes[name]} passes for {tokens} tokens, {seconds[name]:.1f} s")


if __name__ == "__main__":
    main(sys.argv[1:])
