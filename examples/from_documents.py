"""Answer from a knowledge base, and draft from all of it."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specgen

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
handbook = {
    "returns": "You may return any unused item within 30 days, and we refund the price to the card that you paid with.",
    "delivery": "Orders that reach us before noon leave the warehouse on the same day, and arrive within three days.",
}
question = "Quote the rule on returns."
messages = [{"role": "user", "content": f"Handbook: {handbook['returns']}\n\n{question}"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

drafter = hf_specgen.load_drafter(model, remember=False)  # it keeps the documents, but no user's text
drafter.add_documents(handbook.values(), tokenizer)
output = model.generate(**inputs, assistant_model=drafter, max_new_tokens=48, return_dict_in_generate=True)

print(tokenizer.decode(output.sequences[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
print(f"{output.speculation.tokens_per_pass:.2f} tokens per pass")
