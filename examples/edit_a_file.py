"""Pass the old file as the prediction of the new one."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_specgen

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
old_file = """def median(nums):
    ordered = sorted(nums)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2
"""
messages = [
    {"role": "user", "content": f"```python\n{old_file}```\n\nRename `middle` to `mid`. Reply with the whole file."}
]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")

drafter = hf_specgen.load_drafter(model)
output = model.generate(
    **inputs, assistant_model=drafter, prediction=old_file, max_new_tokens=72, return_dict_in_generate=True
)

print(tokenizer.decode(output.sequences[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))
print(f"{output.speculation.tokens_per_pass:.2f} tokens per pass")
print(f"{output.speculation.accepted_prediction_tokens} tokens of the prediction are in the answer")
