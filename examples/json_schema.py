"""Hold the answer to a JSON schema. Text that the schema forces is drafted. It needs the `grammar` extra."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specgen

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
fields = {
    "city_name": {"type": "string", "maxLength": 30},
    "sky_condition": {"enum": ["sun", "cloud", "rain"]},
    "temperature_in_celsius": {"type": "integer"},
}
schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
messages = [{"role": "user", "content": "Describe this as JSON: it is raining in Bergen, at 9 degrees."}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

drafter, grammar = hf_specgen.load_drafter(model), hf_specgen.GrammarLogitsProcessor(tokenizer, json_schema=schema)
output = model.generate(
    **inputs, assistant_model=drafter, logits_processor=[grammar], max_new_tokens=64, return_dict_in_generate=True
)

print(tokenizer.decode(output.sequences[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
print(f"{output.speculation.tokens_per_pass:.2f} tokens per pass")
