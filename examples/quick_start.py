"""Add one argument to `generate`."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specgen

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
messages = [{"role": "user", "content": "Write a Python function that checks whether a number is prime."}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

drafter = hf_specgen.load_drafter(model, "auto")
output = model.generate(**inputs, assistant_model=drafter, max_new_tokens=96, return_dict_in_generate=True)

print(tokenizer.decode(output.sequences[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
print(f"{output.speculation.tokens_per_pass:.2f} tokens per pass")
