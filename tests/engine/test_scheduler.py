"""The budget against a simulated machine, so that no test depends on a clock."""

import random

import pytest

from hf_specgen.core.cost import PassCost
from hf_specgen.core.tree import Tree
from hf_specgen.engine.scheduler import Experience, MeasuredBudget

FREE_UP_TO_SIX = PassCost([1, 6, 16, 32], [1.0, 1.05, 3.0, 6.0], 0, 0)
PROPORTIONAL = PassCost([1, 2, 4], [1.0, 2.0, 4.0], 0, 0)
FLAT = PassCost([1, 32, 64], [1.0, 1.0, 1.01], 0, 0)


def chain(chance, length):
    tree = Tree.root(0)
    for node in range(length):
        tree.add(node, 1, chance ** (node + 1))
    return tree


def simulate(
    cost, claimed, actual, drafting=0.0, rounds=1500, rows=1, true_cost=None, catch_up=0.0, experience=None, noise=0
):
    """Returns the speed-up over plain decoding, and each round's width. `actual` and `drafting` may vary."""
    budget, dice = MeasuredBudget(cost, experience or Experience()), random.Random(0)
    jitter = random.Random(1)
    true_costs = (true_cost or cost).of_widths(64, rows, 0)
    tokens, seconds, widths, behind = 0, 0, [], True
    for round_ in range(rounds):
        allowance = budget.allow(rows, 0, 256, 256, True)
        width = budget.width([[chain(claimed, 20)]] * rows) if allowance else 1
        chance, gained = actual(round_) if callable(actual) else actual, 0
        while gained < width - 1 and dice.random() < chance:
            gained += 1
        proposing = drafting(round_) if callable(drafting) else drafting
        times = (catch_up * (behind and bool(allowance)), proposing * bool(allowance), true_costs[width - 1])
        budget.settle(width, gained, *times[:2], times[2] * jitter.lognormvariate(0, noise))
        tokens, seconds, behind = tokens + 1 + gained, seconds + sum(times), not allowance
        widths.append(width)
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
        budget = MeasuredBudget(cost, Experience())
        nodes = budget.allow(1, 0, 256, 256, True).chain_length + 1
        assert budget.width([[bush.first(nodes)]]) == width


def test_passes_that_are_filled_up_cost_as_much_as_full_ones():
    cost = PassCost([1, 2, 4, 6, 8, 12], [1.0, 2.0, 4.0, 6.0, 8.0, 12.0], 0, 0).in_steps((1, 4, 8, 16))
    assert cost.of_widths(10, 1, 0).tolist() == [1, 4, 4, 4, 8, 8, 8, 8, 12, 12]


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
    experience = Experience()
    speedups = [simulate(FLAT, 0.5, 0.5, 0.5, rounds=10, catch_up=20, experience=experience)[0] for _ in range(40)]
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
    experience = Experience()
    simulate(FLAT, 0.8, 0.0, drafting=10, catch_up=20, rounds=1, experience=experience)
    assert experience.credit < -18


def test_rows_in_step_gain_less_than_rows_apart():
    budget = MeasuredBudget(PassCost([1, 64], [1.0, 4.0], 0, 0), Experience())
    budget.allow(4, 0, 256, 256, True)
    trees = [chain(0.7, 8)] * 4
    assert budget.width([trees]) < budget.width([[tree] for tree in trees])
