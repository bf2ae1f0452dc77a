"""How a server that also drafts shares its time, on a clock that each kind of work advances by a set amount."""

from collections import deque
from types import SimpleNamespace

import pytest

from hf_specgen.drafters.remote.messages import Answer, Ask, Reply
from hf_specgen.serve import drafting


@pytest.fixture
def service(monkeypatch):
    made, done = object.__new__(drafting.DraftingService), []
    monkeypatch.setattr(drafting, "perf_counter", lambda: sum(0.01 if one == "user" else 0.03 for one in done))

    def draft(asks, ended):
        done.append([ask.key for ask in asks] + list(ended))
        return Answer([Reply(ask.key, 0, {}) for ask in asks])

    batcher = SimpleNamespace(is_idle=False, most_running=4, step=lambda: done.append("user") or [])
    vars(made).update(_share=0.25, _owed=0.0, _calls=deque(), _choices=1, _batcher=batcher, done=done)
    vars(made).update(worker=SimpleNamespace(draft=draft), _inbox=SimpleNamespace(put=len))
    return made


def ask(tenant):
    return Ask((tenant, 0), 0, [1], 2, 9)


@pytest.mark.parametrize(("has_users", "share"), [(True, 0.25), (False, 1.0)])
def test_drafts_go_first_but_leave_the_users_their_share(service, has_users, share):
    service._batcher.is_idle = not has_users
    for _ in range(200):
        if not service._calls:
            service.draft([ask("a")], [])
        service._step()
    drafts = 200 - service.done.count("user")
    assert service.done[0] != "user"
    assert 3 * drafts / (200 + 2 * drafts) == pytest.approx(share, abs=0.03)


def test_targets_share_passes_and_each_gets_only_its_own_replies(service):
    answers = [service.draft([ask(tenant)], []) for tenant in "aba"]
    service._step()
    assert service.done == [[("a", 0), ("b", 0)]]
    assert [[reply.key for reply in one.result(0).replies] for one in answers[:2]] == [[("a", 0)], [("b", 0)]]
    assert not answers[2].done()


def test_an_overloaded_server_says_so_at_once_and_still_frees_what_has_ended(service):
    service._choices = 5
    assert service.draft([ask("a")], [("a", 7)]).result(0).is_overloaded
    service._step()
    assert service.done == [[("a", 7)]]
