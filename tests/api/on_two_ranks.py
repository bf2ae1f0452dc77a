"""Run by test_tensor_parallel.py in each of two processes."""

import datetime
import sys
import time
import warnings

import pytest
import torch
import transformers

from hf_specgen import FallbackWarning, load_drafter
from hf_specgen.drafters.base import DraftState

from ..support.networks import Tips, network_drafter
from ..support.oracle import blurred
from ..support.tiny import random_prompts

torch.set_num_threads(1)
warnings.simplefilter("error", FallbackWarning)
torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
folder, rank = sys.argv[1], torch.distributed.get_rank()
whole = transformers.AutoModelForCausalLM.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(
    folder, distributed_config=transformers.DistributedConfig(tp_size=2)
)
assert hasattr(model.model.layers[0].self_attn.q_proj.weight, "full_tensor")
inputs = {**random_prompts([12, 5]), "max_new_tokens": 24, "return_dict_in_generate": True}
plain = model.generate(**inputs).sequences


def accepted(drafter, **more):
    output = model.generate(**inputs, assistant_model=drafter, **more)
    assert output.sequences.tolist() == plain.tolist()
    passes = [None, None]
    torch.distributed.all_gather_object(passes, (output.speculation.passes, output.speculation.drafted))
    assert passes[0] == passes[1]
    return output.speculation.accepted


retrieval = load_drafter(model)
assert sum(accepted(retrieval) for _ in range(2)) > 10
for slowed in (0, 1):
    pause = 0.02 * (rank == slowed)
    with model.register_forward_pre_hook(lambda *_: time.sleep(pause)):  # noqa: B023
        assert accepted(retrieval) > 10
assert accepted(load_drafter(model, blurred(whole), budget=4)) > 10
for method in ("dflash", "eagle3", "specblock"):
    network_drafter(method, whole).save_pretrained(f"{folder}/{method}-{rank}")
    drafter = load_drafter(model, f"{folder}/{method}-{rank}", budget=6)
    drafter.begin = Tips(drafter, plain[:, 12:].tolist())
    assert accepted(drafter) > 10

prompts = [[5, 6, 7], [8, 9]]
found = model.generate_batch(prompts, assistant_model=retrieval, max_new_tokens=6).values()
assert [one.generated_tokens for one in found] == [
    whole.generate(torch.tensor([one]), max_new_tokens=6)[0, len(one) :].tolist() for one in prompts
]

with pytest.MonkeyPatch.context() as patch:
    patch.setattr(DraftState, "observe", lambda *_: 1 / 0)
    assert accepted(retrieval) == 0
for source in ("self", "mtp"):
    with pytest.raises(ValueError, match="split over several processes"):
        load_drafter(model, source)
with pytest.warns(FallbackWarning, match="only one rank drafts"):
    accepted(load_drafter(model, whole, budget=3), verifier="block", do_sample=True, top_k=1)
assert load_drafter(model, "auto", budget=4).has_retrieval
torch.distributed.barrier()
torch.distributed.destroy_process_group()
print(f"Rank {rank} is done")
