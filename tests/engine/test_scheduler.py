"""The scheduler against a simulated machine, so that no test depends on a clock."""

import random

import pytest

from hf_specgen.core.cost import PassCost
from hf_specgen.core.history import History
from hf_specgen.core.tree import Tree
from hf_specgen.engine.scheduler import Limits, MeasuredScheduler, Timing

ROW = Limits(rows=1, context=0, max_nodes=256, max_depth=256, remaining=100)
FREE_UP_TO_SIX = PassCost([1, 6, 16, 32], [1.0, 1.05, 3.0, 6.0], 0, 0)
PROPORTIONAL = PassCost([1, 2, 4], [1.0, 2.0, 4.0], 0, 0)
FLAT = PassCost([1, 32, 64], [1.0, 1.0, 1.01], 0, 0)


def chain(probability, length):
    tree = Tree.root(0)
    for node in range(length):
        tree.add(node, 1, probability ** (node + 1))
    return tree


def simulate(
    cost, claimed, actual, drafting=0.0, rounds=1500, rows=1, true_cost=None, catch_up=0.0, history=None, noise=0
):
    """Returns the speed-up over plain decoding, and each round's mean tree size. `actual` and `drafting` may vary."""
    scheduler, dice, jitter = MeasuredScheduler(cost, history or History()), random.Random(0), random.Random(1)
    true_costs = (true_cost or cost).by_drafts(64 * rows, rows, 0)
    tokens, seconds, widths, behind = 0, 0, [], True
    for round_ in range(rounds):
        drafts = scheduler.budgets([ROW] * rows, True)[0] is not None
        sizes = scheduler.cut([[chain(claimed, 20)]] * rows) if drafts else [1] * rows
        probability, gains = actual(round_) if callable(actual) else actual, [0] * rows
        for row, size in enumerate(sizes):
            while gains[row] < size - 1 and dice.random() < probability:
                gains[row] += 1
        proposing = drafting(round_) if callable(drafting) else drafting
        times = (catch_up * (behind and drafts), proposing * drafts, true_costs[sum(sizes) - rows])
        timing = Timing(*times[:2], times[2] * jitter.lognormvariate(0, noise))
        scheduler.update(list(zip(sizes, gains, strict=True)), timing)
        tokens, seconds, behind = tokens + 1 + sum(gains) / rows, seconds + sum(times), not drafts
        widths.append(sum(sizes) / rows)
    return tokens / seconds * true_costs[0], widths


def test_it_takes_the_free_rows_and_no_more():
    speedup, widths = simulate(FREE_UP_TO_SIX, 0.6, 0.6)
    assert set(widths) == {1, 6}
    assert widths.count(1) < len(widths) / 50
    assert speedup > 2


def test_trees_grow_past_the_usual_limit_where_such_passes_were_timed_and_are_cheap():
    bush = Tree.root(0)
    for token in range(255):
        bush.add(0, token, 1 / 300)
    for cost, width in ((FLAT, 64), (PassCost([1, 64, 128, 256], [1.0, 1.02, 1.05, 2.0], 0, 0), 128)):
        scheduler = MeasuredScheduler(cost, History())
        assert scheduler.cut([[bush.first(scheduler.budgets([ROW], True)[0].max_nodes)]]) == [width]


def test_padded_passes_cost_as_much_as_full_ones():
    cost = PassCost([1, 2, 4, 6, 8, 12], [1.0, 2.0, 4.0, 6.0, 8.0, 12.0], 0, 0).padded_to((1, 4, 8, 16))
    assert cost.by_drafts(9, 1, 0).tolist() == [1, 4, 4, 4, 8, 8, 8, 8, 12, 12]


def test_it_drafts_nothing_where_every_row_costs_a_pass():
    assert set(simulate(PROPORTIONAL, 0.9, 0.9)[1]) == {1}


def test_surer_drafts_get_larger_trees():
    cost = PassCost([1, 16, 32], [1.0, 2.5, 4.1], 0, 0)
    assert simulate(cost, 0.3, 0.3)[1][-1] < simulate(cost, 0.9, 0.9)[1][-1]


def test_the_width_shrinks_as_the_batch_grows():
    assert [simulate(FREE_UP_TO_SIX, 0.6, 0.6, rows=rows)[1][-1] for rows in (1, 3, 16)] == [6, 2, 1]


@pytest.mark.parametrize("catch_up", [0, 3])
def test_useless_drafts_stop_and_are_probed_now_and_again(catch_up):
    speedup, widths = simulate(FLAT, 0.8, 0.0, drafting=0.5, catch_up=catch_up)
    assert speedup > 0.97
    assert 0 < sum(width > 1 for width in widths[500:]) < 60


def test_drafting_resumes_when_the_text_turns_predictable():
    _, widths = simulate(FLAT, 0.8, lambda round_: 0.9 * (round_ > 500), drafting=0.5)
    assert widths[600:].count(1) < 20


def test_reading_long_prompts_for_short_answers_is_given_up():
    history = History()
    speedups = [simulate(FLAT, 0.5, 0.5, 0.5, rounds=10, catch_up=20, history=history)[0] for _ in range(40)]
    assert sum(speedup < 1 for speedup in speedups) <= 2


def test_a_wrong_calibration_does_not_make_it_slower():
    assert simulate(FLAT, 0.5, 0.5, true_cost=PassCost([1, 8, 16], [1.0, 3.0, 4.0], 0, 0))[0] > 0.95
    assert simulate(FLAT, 0.5, 0.5, true_cost=PROPORTIONAL, rounds=6000)[0] > 0.95


def test_a_noisy_machine_costs_little():
    assert simulate(FREE_UP_TO_SIX, 0.4, 0.4, noise=0.15)[0] > 0.97 * simulate(FREE_UP_TO_SIX, 0.4, 0.4)[0]


@pytest.mark.parametrize("stalled", [1, 200])
def test_one_stall_while_drafting_does_not_end_it(stalled):
    _, widths = simulate(FREE_UP_TO_SIX, 0.6, 0.6, drafting=lambda round_: 500 * (round_ == stalled))
    assert widths.count(1) < len(widths) / 50


@pytest.mark.parametrize("drafting", [10, lambda round_: 20 * (round_ % 5 == 0)])
def test_a_drafter_that_stalls_often_is_stopped(drafting):
    assert simulate(FREE_UP_TO_SIX, 0.6, 0.6, drafting=drafting, rounds=6000)[0] > 0.97


def test_catching_up_is_charged_even_beside_a_stall():
    history = History()
    simulate(FLAT, 0.8, 0.0, drafting=10, catch_up=20, rounds=1, history=history)
    assert history.credit < -18


def sizes(trees, limits=None, **options):
    scheduler = MeasuredScheduler(PassCost([1, 64], [1.0, 5.0], 0, 0), History(), **options)
    scheduler.budgets(limits or [ROW._replace(rows=len(own)) for own in trees], True)
    return scheduler.cut(trees)


def test_rows_in_step_gain_less_than_rows_apart():
    assert sizes([[chain(0.7, 8)] * 4])[0] < min(sizes([[chain(0.7, 8)]] * 4))


def test_one_cut_gives_each_sequence_its_own_size_unless_the_pass_is_padded():
    trees = [[chain(0.95, 8)], [chain(0.6, 8)], [chain(0.1, 8)]]
    assert sizes(trees) == [9, 4, 1]  # every node above 0.18, which is what a token costs here
    assert len(set(sizes(trees, is_padded=True))) == 1


def test_a_call_spends_its_drafts_on_the_row_that_will_end_last():
    trees, limits = [[chain(0.7, 12)]] * 3, [ROW, ROW._replace(remaining=130), ROW]
    first, last, _ = sizes(trees, limits, waits_for_all=True)
    assert first < sizes(trees, limits)[0] == sizes(trees, limits)[1] < last
