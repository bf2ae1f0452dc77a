"""A drafter of your own: this one suggests whatever has followed the last two tokens before."""

from collections import Counter

from transformers import pipeline

import hf_specgen


class TrigramDrafter(hf_specgen.NextTokenDrafter):
    def suggest(self, tokens: list[int]) -> dict[int, float]:
        counts = Counter(tokens[at] for at in range(2, len(tokens)) if tokens[at - 2 : at] == tokens[-2:])
        return {token: count / (counts.total() + 0.5) for token, count in counts.items()}


generator = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")
drafter = TrigramDrafter(generator.model, budget=8)

messages = [{"role": "user", "content": "Repeat this sentence: The ferry leaves the harbour at nine every morning."}]
output = generator(messages, assistant_model=drafter, do_sample=False, max_new_tokens=32, return_full_text=False)
print(output[0]["generated_text"])
print(f"{drafter.stats.tokens_per_pass:.2f} tokens per pass")
