"""A remote drafter's worker in this process, behind a link that can misbehave."""

from concurrent.futures import Future

from hf_specgen.api.parallel import KINDS
from hf_specgen.drafters.base import Settings
from hf_specgen.drafters.remote.actors import Link
from hf_specgen.drafters.remote.worker import DraftWorker


class LocalLink(Link):
    """`fault` gets a call's number and its true answer. It returns the answer to give, or None for no reply."""

    def __init__(self, draft_model, fault=lambda _, answer: answer):
        super().__init__(None)
        self.worker, self.fault, self.calls, self.answers = DraftWorker(draft_model, kernels=False), fault, [], []

    def _actor(self, ray):
        raise NotImplementedError

    def open(self):
        return self.worker.token_ids

    def call(self, asks, ended):
        future = Future()
        self.calls.append(asks)
        self.answers.append(self.worker.draft(asks, ended))
        if (answer := self.fault(len(self.calls) - 1, self.answers[-1])) is not None:
            future.set_result(answer)
        return future


def remote_drafter(kind, model, draft_model, budget=5, fault=lambda _, answer: answer, **options):
    drafter = KINDS[kind](model, Settings(budget, kernels=False), LocalLink(draft_model, fault), **options)
    drafter.prepare(model)
    return drafter
