"""In a batch, each row accepts its own number of drafted tokens in each pass."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specgen

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name, padding_side="left")
chats = [[{"role": "user", "content": text}] for text in ("What is the capital of Peru?", "Count from one to ten.")]
inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

drafter = hf_specgen.load_drafter(model)
output = model.generate(**inputs, assistant_model=drafter, max_new_tokens=32)

print(*tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True), sep="\n\n")
print(f"{drafter.stats.tokens_per_row_pass:.2f} tokens per pass, for each row")
