import os
import subprocess
import sys
import textwrap

import pytest
import torch

from hf_specgen import load_drafter
from hf_specgen.core.layout import Layout
from hf_specgen.kernels.cpu import attention, autotune, host, linear, norm

from ...support.tiny import random_prompts, tiny_model

OPTIONS = {**random_prompts([20]), "max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}
only_x86 = pytest.mark.skipif(host.vector_lanes() == 4, reason="asks LLVM for an x86 processor")


@pytest.fixture
def launches(monkeypatch, tmp_path):
    """Makes our kernels win the autotuning, and notes each launch."""
    monkeypatch.setenv("HF_SPECGEN_CACHE", str(tmp_path))
    monkeypatch.setattr(autotune, "fastest_by_rows", lambda *_: ["kernel"] * 5)
    monkeypatch.setattr(autotune, "best_prefetch", lambda *_: "bypass")
    seen = set()
    for module, name in ((linear, "build_linear"), (attention, "build_attention"), (norm, "build_norm")):
        build = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *key, build=build, name=name: seen.add(name) or build(*key))
    return seen


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float32, 1e-4), pytest.param(torch.float16, 0.05, marks=pytest.mark.slow), (torch.bfloat16, 0.3)],
)
def test_the_kernels_run_and_give_the_models_logits(launches, dtype, tolerance):
    model = tiny_model(head_dim=64).to(dtype)
    drafter = load_drafter(model, budget=6)
    launches.clear()
    output = model.generate(**OPTIONS, assistant_model=drafter)
    assert launches == {"build_linear", "build_attention", "build_norm"}
    expected = model(output.sequences[:, :-1]).logits[0, 19:].float()
    torch.testing.assert_close(torch.cat(output.logits), expected, atol=tolerance, rtol=0)


def test_the_attention_kernel_takes_flat_passes_without_a_mask(launches, monkeypatch):
    model, given, launch = tiny_model(head_dim=64), [], attention.attention
    drafter = load_drafter(model, budget=6)
    monkeypatch.setattr(attention, "attention", lambda *own, **more: given.append(own[3]) or launch(*own, **more))
    model.generate(**random_prompts([20, 7]), max_new_tokens=12, assistant_model=drafter)
    assert len(given) == drafter.stats.layer_passes
    assert all(isinstance(visible, Layout) for visible in given)


def test_kernels_off_keeps_the_models_operators(launches):
    model = tiny_model(head_dim=64)
    model.generate(**OPTIONS, assistant_model=load_drafter(model, budget=6, kernels=False))
    assert not launches


@pytest.mark.parametrize("prepack", [False, True])
def test_a_second_copy_of_the_weights_is_made_only_on_request(launches, monkeypatch, prepack):
    monkeypatch.setattr(
        autotune, "fastest_by_rows", lambda _, offered: ["prepacked" if "prepacked" in offered else "kernel"] * 5
    )
    model = tiny_model()
    output = model.generate(**OPTIONS, assistant_model=load_drafter(model, budget=6, prepack=prepack))
    assert torch.equal(output.sequences, model.generate(**OPTIONS).sequences)
    assert ("build_linear" in launches) != prepack


def run_fresh(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@only_x86
@pytest.mark.slow
def test_a_processor_without_avx2_keeps_the_models_operators():
    code = """
        import hf_specgen
        from hf_specgen.runner import ModelRunner
        from tests.support.tiny import random_prompts, tiny_model

        model, options = tiny_model(), {**random_prompts(), "max_new_tokens": 9}
        assert ModelRunner.of(model).operators() is None
        drafter = hf_specgen.load_drafter(model)
        assert model.generate(**options, assistant_model=drafter).equal(model.generate(**options))
    """
    run_fresh(code, NUMBA_CPU_NAME="generic")


@pytest.mark.slow
def test_compiled_code_is_reused_and_threads_can_share_the_fallback_pool():
    linear.linear(torch.ones(1, 32), torch.ones(48, 32), None, lanes=8)
    code = """
        from concurrent.futures import ThreadPoolExecutor
        import torch
        from hf_specgen.kernels.cpu import host, linear

        def run(_):
            with host.kernel_threads():
                return linear.linear(torch.ones(9, 512), torch.ones(999, 512), None, lanes=8).mean().item()

        assert set(ThreadPoolExecutor(4).map(run, range(200))) == {512}
        assert linear.build_linear(torch.float32, 8, False).stats.cache_hits
    """
    run_fresh(code, NUMBA_THREADING_LAYER="workqueue")


@pytest.mark.slow
def test_starting_the_kernels_leaves_pytorchs_thread_count():
    code = """
        import torch
        from hf_specgen.kernels.cpu import host

        torch.set_num_threads(1)
        assert host.vector_lanes() and torch.get_num_threads() == 1
    """
    run_fresh(code)


@only_x86
@pytest.mark.slow
def test_the_avx512_tiles_compile_to_wide_registers(tmp_path):
    """Compiled only: the machine that runs this test may not have AVX-512."""
    code = """
        import numba, torch
        from hf_specgen.kernels.cpu import host, tiles

        assert host.vector_lanes() == 16

        signature = "void(int64, Tuple((int64, int64, int64, int64, int64, boolean, int64, int64, int64, int64)))"
        widened = numba.njit(signature)(lambda rows, operands: tiles.multiply_panel(1, 16, 0, rows, operands))
        paired = numba.njit(signature)(lambda rows, operands: tiles.multiply_panel(1, 16, 1, rows, operands))
        for panel, name in ((widened, "vfmadd"), (paired, "vdpbf16ps")):
            lines = [line for line in panel.inspect_asm(panel.signatures[0]).splitlines() if name in line]
            assert lines and all("zmm" in line and "rsp" not in line for line in lines)
    """
    features = "+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512bf16"
    run_fresh(code, NUMBA_CPU_NAME="cooperlake", NUMBA_CPU_FEATURES=features, NUMBA_CACHE_DIR=str(tmp_path))
