"""Transcribes a recording with Whisper, for which a smaller Whisper drafts. Reading the file needs ffmpeg.

python examples/speech/transcribe.py RECORDING [MODEL [DRAFT_MODEL]]
"""

import sys

from transformers import pipeline

import hf_specgen


def main(recording: str, model: str = "openai/whisper-small", draft_model: str = "openai/whisper-tiny") -> None:
    transcriber = pipeline("automatic-speech-recognition", model)
    drafter = hf_specgen.load_drafter(transcriber.model, draft_model)
    # The pipeline's default of five beams cannot use drafts. Timestamps let it take recordings of over 30 seconds.
    settings = {"assistant_model": drafter, "num_beams": 1}
    print(transcriber(recording, return_timestamps=True, generate_kwargs=settings)["text"].strip())
    print(f"{drafter.stats.tokens_per_pass:.2f} tokens per pass")


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
