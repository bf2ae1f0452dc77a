"""A pipeline passes the drafter on to `generate`. The statistics are in `drafter.stats`."""

from transformers import pipeline

import hf_specgen

generator = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")
drafter = hf_specgen.load_drafter(generator.model)

messages = [{"role": "user", "content": "Fix the spelling: The quick brown fox jumpd over the lazy dog and ran awey."}]
print(generator(messages, assistant_model=drafter, max_new_tokens=32, return_full_text=False)[0]["generated_text"])
print(f"{drafter.stats.tokens_per_pass:.2f} tokens per pass")
