"""DIVERSED is lossy: it accepts more drafts, and changes the text."""

from pathlib import Path

from transformers import pipeline

import hf_specgen

DRAFTERS = Path(__file__).parents[1] / "drafters"

generator = pipeline("text-generation", "HuggingFaceTB/SmolLM2-360M-Instruct")
drafter = hf_specgen.load_drafter(generator.model, "HuggingFaceTB/SmolLM2-135M-Instruct", shape="chain", budget=8)
head = hf_specgen.EnsembleVerifier.from_pretrained(DRAFTERS / "diversed")

messages = [{"role": "user", "content": "Mia has 14 marbles and wins 9 more. How many does she have now?"}]
print(
    generator(messages, assistant_model=drafter, verifier=head, max_new_tokens=32, return_full_text=False)[0][
        "generated_text"
    ]
)
print(f"{drafter.stats.tokens_per_pass:.2f} tokens per pass, lossy: {drafter.stats.divergence:.3f} nats per token")
