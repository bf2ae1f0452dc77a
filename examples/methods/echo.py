"""ECHO: the model's own early layers rank the drafts, here through a trained adapter."""

from pathlib import Path

from transformers import pipeline

import hf_specgen

DRAFTERS = Path(__file__).parents[1] / "drafters"

generator = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")
drafter = hf_specgen.load_drafter(generator.model, DRAFTERS / "echo", budget=8)

messages = [{"role": "user", "content": "Give me three tips for sleeping better."}]
print(generator(messages, assistant_model=drafter, max_new_tokens=32, return_full_text=False)[0]["generated_text"])
print(f"{drafter.stats.tokens_per_pass:.2f} tokens per pass")
