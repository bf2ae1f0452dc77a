"""Stand-ins for the demo's models and for ZeroGPU's `spaces` package."""

import importlib
import multiprocessing
import pickle
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers

from hf_specgen.core.stats import Round, Speculation
from hf_specgen.core.tree import Tree


def byte_tokenizer():
    """One token for each byte. Its chat template adds only a new line."""
    names = ["<end>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({name: token for token, name in enumerate(names)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    template = "{{ messages[0].content + '\n' }}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=template)


class EchoModel:
    """Repeats its prompt. With a drafter, a round after the first accepts two drafts and rejects one."""

    def __init__(self):
        self.seconds = {"plain": 0.0, "fast": 0.0}  # for each token
        self.calls, self.running, self.error, self.fallback = 0, threading.Event(), None, None

    def generate(self, ids, *, streamer, max_new_tokens, assistant_model=None, prediction=None, **_):
        *prompt, last = ids[0].tolist()
        tokens = [*prompt, 0][:max_new_tokens]
        self.calls, self.prediction, self.max_new_tokens = self.calls + 1, prediction, max_new_tokens
        self.running.set()
        try:
            streamer.put(ids)
            for token in tokens:
                time.sleep(self.seconds["fast" if assistant_model else "plain"])
                streamer.put(torch.tensor([token]))
        finally:
            self.running.clear()
        if self.error:
            raise self.error
        streamer.end()
        rounds = [] if self.fallback else _rounds(last, tokens)
        return SimpleNamespace(speculation=Speculation(rounds=rounds, fallback=self.fallback))


def _rounds(last, tokens):
    rounds = [Round({0: Tree.root(last)}, {0: [0]}, {0: tokens[:1]})]
    for start in range(1, len(tokens), 3):
        new = tokens[start : start + 3]
        tree = Tree([tokens[start - 1], *new[:-1], last], [*range(-1, len(new) - 1), 0])
        rounds.append(Round({0: tree}, {0: list(range(len(new)))}, {0: new}))
    return rounds


def _methods_module(model):
    methods = {
        "Retrieval": SimpleNamespace(about="It looks drafts up.", model=model, verifier=None),
        "DIVERSED (lossy)": SimpleNamespace(about="It accepts more.", model=model, verifier=object()),
    }
    return SimpleNamespace(DEVICE="cpu", METHODS=methods, TOKENIZER=byte_tokenizer(), warm_drafter=lambda *_: object())


@contextmanager
def imported(name, model, **stand_ins):
    """A fresh copy of one of the demo's modules, which runs on this model."""
    with pytest.MonkeyPatch.context() as patch:
        for module, stand_in in {"methods": _methods_module(model), **stand_ins}.items():
            patch.setitem(sys.modules, module, stand_in)
        try:
            yield importlib.import_module(name)
        finally:
            for module in ("app", "handler", "comparison", "zero_gpu", "turns"):
                sys.modules.pop(module, None)


class Spaces:
    """Like ZeroGPU, it runs a generator in a forked process, pickles what goes in and out, and kills it when late."""

    def __init__(self):
        self.durations, self.processes, self.refusal = [], [], None

    def GPU(self, duration):
        self.durations.append(duration)
        return lambda task: lambda *arguments: self._run(task, pickle.dumps(arguments))

    def _run(self, task, arguments):
        if self.refusal:
            raise RuntimeError(self.refusal)
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)

        def work():
            for value in task(*pickle.loads(arguments)):
                sender.send(value)
            sender.send(None)

        self.processes.append(process := context.Process(target=work, daemon=True))
        process.start()
        deadline = time.monotonic() + self.durations[-1]
        try:
            while (left := deadline - time.monotonic()) > 0 and receiver.poll(left):
                if (value := receiver.recv()) is None:
                    return
                yield value
            raise RuntimeError("GPU task aborted")
        finally:
            process.kill()
            process.join()
