"""A quantised model takes a drafter like any other. It needs the `bnb` extra."""

from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import hf_specgen

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = AutoModelForCausalLM.from_pretrained(name, quantization_config=four_bits)
tokenizer = AutoTokenizer.from_pretrained(name)
messages = [{"role": "user", "content": "Repeat this sentence: The ferry leaves the harbour at nine every morning."}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)

drafter = hf_specgen.load_drafter(model, budget=16)
output = model.generate(**inputs, assistant_model=drafter, max_new_tokens=16)

print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
print(f"{drafter.stats.tokens_per_pass:.2f} tokens per pass")
