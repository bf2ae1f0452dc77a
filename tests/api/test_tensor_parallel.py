import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ..support.oracle import Oracle
from ..support.tiny import random_prompts, tiny_model


@pytest.mark.slow
def test_two_ranks_make_the_same_passes_and_give_the_plain_text(tmp_path):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [sys.executable, *launch, "-m", "tests.api.on_two_ranks", str(tmp_path)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert done.stdout.count("is done") == 2, done.stderr[-6000:]


def test_other_kinds_of_sharding_run_plain_and_say_why():
    model = tiny_model()
    model._device_mesh, model.config.distributed_config = object(), SimpleNamespace(pp_size=2, to_dict=dict)
    Oracle("scripted").check(model, random_prompts(), fallback="under pipeline parallelism")
