"""A streamed chat of several turns. The drafter remembers earlier turns, so text that repeats them is faster."""

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import hf_specgen

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
drafter = hf_specgen.load_drafter(model)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)

messages = []
for question in ("Write a Python function that adds two numbers.", "Now make it add three."):
    print(f"> {question}")
    messages.append({"role": "user", "content": question})
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, assistant_model=drafter, streamer=streamer, max_new_tokens=48)
    answer = tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})

print(f"{drafter.stats.tokens_per_pass:.2f} tokens per pass")
