"""Train a drafter on your own texts, and load it again.

Real training needs far more text. Without `data`, the model generates it.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import pipeline

import hf_specgen

generator = pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")
notices = [
    f"Train {number} to Leeds leaves from platform {number % 5 + 1}. Please mind the gap." for number in range(20)
]

with TemporaryDirectory() as folder:
    data, output = Path(folder, "notices.txt"), Path(folder, "drafter")
    data.write_text("\n".join(notices))
    print(hf_specgen.train("retrieval", generator.model, output, data=data))
    drafter = hf_specgen.load_drafter(generator.model, output)

print(generator("Train 31 to Leeds leaves", assistant_model=drafter, max_new_tokens=16)[0]["generated_text"])
print(f"{drafter.stats.tokens_per_pass:.2f} tokens per pass")
