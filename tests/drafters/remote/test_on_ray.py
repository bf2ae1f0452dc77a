"""With real Ray processes on this machine."""

import copy
import logging
import time

import psutil
import pytest
import torch

from hf_specgen import load_drafter
from hf_specgen.bench.over_http import started_server
from hf_specgen.utils import ray_cluster

from ...serve.conftest import chat, chat_model, client_for, wait_until
from .test_methods import checked

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.slow
PATIENT = {"budget": 5, "kernels": False, "timeout": 30}


def test_its_own_actor_starts_drafts_survives_a_kill_and_stops(llama, saved_llama, caplog):
    before = set(psutil.Process().children(recursive=True))
    drafter = load_drafter(llama, saved_llama, parallel="ssd", mode="parallel", device_map="cpu", **PATIENT)
    actor, started = drafter.connection.link.handle, set(psutil.Process().children(recursive=True)) - before
    stats = checked(llama, drafter, [12, 5])
    assert (stats.hit_rate, stats.accepted) == (1, stats.drafted)
    assert checked(llama, drafter, do_sample=True, top_k=2).accepted
    assert ray.get(actor.text_count.remote()) == 0

    by_name = drafter  # a loaded model is harder to restart, since Ray must still hold it
    drafter = load_drafter(llama, copy.deepcopy(llama), parallel="ssd", mode="parallel", **PATIENT)
    actor = drafter.connection.link.handle
    by_name.release()
    assert checked(llama, drafter).accepted > 15

    def kill(ids, scores):
        if ids.shape[1] == 30 and drafter.stats.tokens and not killed:
            killed.append(ray.kill(actor, no_restart=False))
        return scores

    killed, inputs = [], {"input_ids": torch.arange(5, 17)[None], "max_new_tokens": 60}
    found = llama.generate(**inputs, assistant_model=drafter, logits_processor=[kill])
    assert (len(killed), found.tolist()) == (1, llama.generate(**inputs).tolist())
    wait_until(lambda: drafter.connection.is_up or time.sleep(0.1), seconds=120)
    assert checked(llama, drafter).accepted > 15
    assert len([one for one in caplog.records if one.levelno >= logging.WARNING and "drafter" in one.message]) == 1
    drafter.release()
    assert not ray.is_initialized()
    assert not [one for one in psutil.wait_procs(started, 30)[1] if one.status() != psutil.STATUS_ZOMBIE]


def test_a_shared_drafter_serves_its_own_users_and_two_targets(tmp_path):
    for part in (served := chat_model()):
        part.save_pretrained(tmp_path)
    model, folder = served[0], str(tmp_path)
    model.generation_config.eos_token_id = None
    address = ray_cluster.join(None).get_runtime_context().gcs_address
    try:
        with pytest.raises(ValueError, match="run `hf-specgen serve-drafter`"):
            load_drafter(model, folder, parallel="spectre", address=address)
        options = [
            "--model",
            folder,
            "--drafter",
            "retrieval",
            "--budget",
            "1",
            "--no-kernels",
            "--ray-address",
            address,
        ]
        with started_server(options, "serve-drafter") as (url, _):
            drafters = [load_drafter(model, folder, parallel="spectre", address=address, **PATIENT) for _ in range(2)]
            stream = chat(client_for(url), max_tokens=300, logit_bias={"0": -100}, stream=True)
            assert all(checked(model, drafter).accepted > 10 for drafter in drafters)
            assert list(stream)[-1].choices[0].finish_reason == "length"
            wait_until(lambda: ray.get(drafters[0].connection.link.handle.text_count.remote()) == 0)
        assert checked(model, drafters[0]).accepted == 0
        for drafter in drafters:
            drafter.release()
    finally:
        ray_cluster.leave()
    assert not ray.is_initialized()
