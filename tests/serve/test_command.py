"""`serve` and `bench --concurrency` as processes."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import openai
import psutil
import pytest

from hf_specgen.bench.over_http import started_server
from hf_specgen.cli import main, serve

from .conftest import chat, client_for, wait_until

QUICK = ["--drafter", "retrieval", "--budget", "4", "--no-kernels"]
LONG = {"max_tokens": 600, "logit_bias": {"0": -100}, "temperature": 1, "seed": 1}


@pytest.mark.slow
def test_it_binds_to_this_machine_and_drains_on_sigterm(saved_chat_model, monkeypatch):
    monkeypatch.setenv(serve.KEYS_VARIABLE, "first,second")
    with started_server(["--model", saved_chat_model, *QUICK]) as (url, process):
        assert {one.laddr.ip for one in psutil.Process(process.pid).net_connections() if one.status == "LISTEN"} == {
            "127.0.0.1"
        }
        with pytest.raises(openai.AuthenticationError):
            chat(client_for(url))
        stream = chat(client_for(url, "second"), **LONG, stream=True, stream_options={"include_usage": True})
        next(stream)
        process.terminate()
        assert (list(stream)[-1].usage.completion_tokens, process.wait(60)) == (600, 0)


def test_bad_options_are_refused_before_a_model_is_loaded(capsys, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            ("--port", str(taken.getsockname()[1])): "change `--host` or `--port`",
            ("--api-key", ""): "API key is empty",
            ("--ray-address", "auto"): "needs `--replicas`",
            ("--replicas", "2", "--parallel", "ssd"): "needs a device" if find_spec("ray") else "needs ray",
        }
        for arguments, words in cases.items():
            assert (main(["serve", "--model", "none", *arguments]), words in capsys.readouterr().err) == (2, True)
    monkeypatch.setattr(serve, "find_spec", lambda name: None if name == "ray" else name)
    assert (main(["serve", "--model", "none", "--replicas", "2"]), "[ray]" in capsys.readouterr().err) == (2, True)


def shape(value):
    return {name: shape(one) for name, one in value.items()} if isinstance(value, dict) else None


def test_the_benchmark_times_a_running_server_and_keeps_its_format(server, tmp_path, capsys):
    (tmp_path / "prompts.jsonl").write_text("".join(f'{{"prompt": "q{number}"}}\n' for number in range(5)))
    command = ["bench", "--model", "tiny", "--url", f"{server.root}/v1", "--prompts", str(tmp_path / "prompts.jsonl")]
    assert main([*command, "--concurrency", "2", "--max-new-tokens", "6", "--json", str(tmp_path / "out.json")]) == 0
    report, saved = (
        json.loads(path.read_text()) for path in (tmp_path / "out.json", Path(__file__).parent / "results_v1.json")
    )
    ((result,), (old,)) = report.pop("results").values(), saved.pop("results").values()
    assert (result["requests"], result["tokens"], "first token" in capsys.readouterr().out) == (4, 24, True)
    assert (shape(result), shape(report)) == (shape(old), shape(saved))
    for more, words in {
        ("--concurrency", "6"): "as many prompts",
        ("--concurrency", "1", "--forget"): "`--forget`",
    }.items():
        assert (main([*command, *more]), words in capsys.readouterr().err) == (2, True)


@pytest.mark.slow
def test_the_benchmark_starts_a_server_for_each_method(saved_chat_model, tmp_path, capsys):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}')
    options = [
        "--prompts",
        str(tmp_path / "prompts.jsonl"),
        "--no-kernels",
        "--max-new-tokens",
        "4",
        "--concurrency",
        "2",
    ]
    assert (
        main(
            [
                "bench",
                "--model",
                saved_chat_model,
                *options,
                "--methods",
                "kernels",
                "--drafter",
                "echo",
                "exit_layer=1",
            ]
        )
        == 0
    )
    assert [line.split()[0] for line in capsys.readouterr().out.strip().splitlines()[-2:]] == ["kernels", "echo"]


@pytest.mark.slow
def test_on_ray_a_conversation_keeps_its_replica_and_no_request_is_lost_when_one_is_killed(saved_chat_model):
    with started_server(["--model", saved_chat_model, *QUICK, "--replicas", "2"]) as (url, process):
        client, command = client_for(url), psutil.Process(process.pid)

        def replicas():
            return [one for one in command.children(recursive=True) if "ServeReplica" in " ".join(one.cmdline())]

        for number in range(6):
            messages = [{"role": "user", "content": f"{number} is what this conversation is about"}]
            chat(client, messages)
            later = chat(
                client, [*messages, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "So?"}]
            )
            assert later.usage.prompt_tokens_details.cached_tokens > 40
        with pytest.raises(openai.BadRequestError):
            chat(client, max_tokens=5000, stream=True)

        victim, _ = replicas()
        texts, idle = [f"Question {number}" for number in range(12)], victim.cpu_times().user
        with ThreadPoolExecutor(12) as clients:
            answers = [clients.submit(chat, client, text, **LONG | {"max_tokens": 200}) for text in texts]
            wait_until(lambda: victim.cpu_times().user > idle + 0.3)
            victim.kill()
        assert [one.result().usage.completion_tokens for one in answers] == [200] * 12
        assert answers[0].result().choices == chat(client, texts[0], **LONG | {"max_tokens": 200}).choices
        wait_until(lambda: len([one for one in replicas() if one.pid != victim.pid]) == 2, seconds=120)
        children = command.children(recursive=True)
        process.terminate()
        assert process.wait(120) == 0
        assert not [one for one in psutil.wait_procs(children, 30)[1] if one.status() != psutil.STATUS_ZOMBIE]
