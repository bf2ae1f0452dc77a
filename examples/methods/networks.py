"""Three more drafting networks: SpecBlock, H-Spec and FlexDraft. Each also learns as it goes."""

from pathlib import Path

from transformers import pipeline

import hf_specgen

DRAFTERS = Path(__file__).parents[1] / "drafters"

generator = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")
messages = [{"role": "user", "content": "Give me three tips for sleeping better."}]
for name in ("specblock", "hspec", "flexdraft"):
    drafter = hf_specgen.load_drafter(generator.model, DRAFTERS / name, budget=8, adapt=True)
    print(generator(messages, assistant_model=drafter, max_new_tokens=32, return_full_text=False)[0]["generated_text"])
    print(f"{name}: {drafter.stats.tokens_per_pass:.2f} tokens per pass")
