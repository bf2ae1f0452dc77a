"""No reply, however wrong in its timing, changes the text or holds a call up for long."""

import copy
import logging

import pytest

from hf_specgen.drafters.remote import connection
from hf_specgen.drafters.remote.messages import Answer

from ...support.remote import remote_drafter
from ...support.tiny import tiny_model
from .test_methods import KINDS, checked

BROKEN = range(3, 7)


def broken(fault):
    def call(number, answer):
        if number not in BROKEN:
            return answer
        if isinstance(fault, Exception):
            raise fault
        return fault

    return call


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    for name in ("RETRY_SECONDS", "OVERLOAD_SECONDS", "LOST_SECONDS"):
        monkeypatch.setattr(connection, name, 0.0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("fault", "words"),
    [(None, "took over 0.01 s"), (OSError("it died"), "has failed (it died"), (Answer([], 0, True), "is overloaded")],
)
def test_a_fault_means_plain_steps_one_warning_and_a_return(llama, caplog, kind, fault, words):
    drafter = remote_drafter(kind, llama, copy.deepcopy(llama), fault=broken(fault), timeout=0.01, mode="parallel")
    sizes = [
        len(tree) for one in checked(llama, drafter, [12, 5], max_new_tokens=60).rounds for tree in one.trees.values()
    ]
    (warning,) = (one.message for one in caplog.records if one.levelno >= logging.WARNING)
    assert words in warning
    assert 1 in sizes[4:-6]
    assert 5 in sizes[-6:]
    assert not drafter.connection.link.worker.texts


@pytest.mark.parametrize("kind", KINDS)
def test_stale_and_duplicate_replies_are_never_taken_for_fresh_ones(llama, kind):
    def call(number, answer):
        earlier = [reply for one in drafter.connection.link.answers[:number] for reply in one.replies]
        return Answer(earlier if number % 3 == 2 else [*answer.replies, *earlier, *answer.replies])

    drafter = remote_drafter(kind, llama, copy.deepcopy(llama), fault=call, mode="parallel")
    stats = checked(llama, drafter, [12, 5], max_new_tokens=40)
    assert stats.accepted == stats.drafted > 20  # the twin's drafts for another text would be wrong


@pytest.mark.parametrize("kind", KINDS)
def test_a_drafter_that_has_lost_its_texts_gets_them_again(llama, kind):
    def call(number, answer):
        if number == 3:
            worker._drop(list(worker.texts))
        return answer

    drafter = remote_drafter(kind, llama, copy.deepcopy(llama), fault=call)
    worker = drafter.connection.link.worker
    stats = checked(llama, drafter, max_new_tokens=50)
    assert stats.accepted == stats.drafted > 30


def test_a_lost_reply_that_no_round_waits_for_is_noticed(llama, caplog):
    def call(number, answer):
        return None if number == 3 else answer

    stranger = tiny_model(seed=5)  # its drafts are rejected, so SPECTRE's guess is never wanted
    drafter = remote_drafter("spectre", llama, stranger, fault=call, timeout=0.001, mode="parallel")
    checked(llama, drafter, max_new_tokens=40)
    assert "took over" in caplog.text
    assert sum(map(bool, drafter.connection.link.calls)) > 10


def test_an_actor_that_hangs_on_a_long_prompt_gets_a_warning(llama, caplog):
    drafter = remote_drafter("ssd", llama, copy.deepcopy(llama), fault=lambda *_: None, timeout=0.01)
    assert checked(llama, drafter, [40]).drafted == 0
    assert "does not answer" in caplog.text


def test_an_aborted_call_frees_its_state(llama):
    def fail(ids, scores):
        if ids.shape[1] > 20:
            raise KeyboardInterrupt
        return scores

    drafter = remote_drafter("ssd", llama, copy.deepcopy(llama))
    with pytest.raises(KeyboardInterrupt):
        llama.generate(
            llama.dummy_inputs["input_ids"][:1], assistant_model=drafter, logits_processor=[fail], max_new_tokens=40
        )
    assert any(drafter.connection.link.calls)
    assert not drafter.connection.link.worker.texts
