import json
import os
from collections import defaultdict
from math import inf
from pathlib import Path

import pytest

from surerun_harness import statistics as st
from surerun_harness.statistics import Cluster


def close(value):
    return pytest.approx(value, abs=5e-7)


def test_the_zero_event_bound_is_roughly_three_over_n():
    assert st.zero_event_bound(200) == close(0.014867)
    assert st.zero_event_bound(1) == pytest.approx(0.95)
    assert st.zero_event_bound(0) == st.zero_event_bound(-1) == 1.0


def test_clean_trials_are_the_fewest_that_show_a_rate():
    assert [st.clean_trials(rate) for rate in (0.05, 0.01, 0.001)] == [59, 299, 2995]
    assert st.zero_event_bound(2994) == pytest.approx(0.00100008, abs=5e-9)
    assert st.clean_trials_by_wilson(0.001) == 3838
    assert st.clean_trials_by_wilson(0.02) == 189
    assert st.wilson(188, 188).low < 0.98 <= st.wilson(189, 189).low


@pytest.mark.parametrize(
    ("hits", "n", "interval"),
    [(5, 5, (0.565509, 1)), (95, 100, (0.888248, 0.978457)), (0, 200, (0, 0.018846)), (0, 0, (0, 1))],
)
def test_wilson(hits, n, interval):
    assert st.wilson(hits, n) == close(interval)


def test_wilson_has_exact_ends_and_widens_with_confidence():
    assert all(st.wilson(n, n).high == 1 and st.wilson(0, n).low == 0 for n in range(1, 300))
    assert st.wilson(95, 100, 0.99) == pytest.approx((0.8609, 0.9832), abs=1e-4)


def test_mcnemar_is_exact_below_25_discordant_pairs():
    assert st.mcnemar(1, 9) == st.mcnemar(9, 1) == close(0.021484)
    assert st.mcnemar(0, 0) == st.mcnemar(4, 4) == st.mcnemar(20, 20) == 1
    assert st.mcnemar(0, 24) == 2**-23
    assert st.mcnemar(5, 20) == pytest.approx(0.005110, abs=1e-6)  # chi-squared of 7.84


def test_differences_match_newcombes_worked_examples():
    assert st.difference((48, 80), (56, 70)) == pytest.approx((0.0524, 0.3339), abs=1e-4)
    assert st.paired_difference(36, 2, 12, 0) == pytest.approx((0.0569, 0.3404), abs=1e-4)
    assert st.paired_difference(20, 2, 12, 16) == pytest.approx((0.0562, 0.3292), abs=1e-4)


def test_pairs_that_all_agree_still_leave_doubt():
    assert st.paired_difference(54, 0, 0, 0) == pytest.approx((-0.0664, 0.0664), abs=1e-4)


def test_a_comparison_is_sized_beforehand():
    assert st.paired_trials(margin=0.05, discordance=0.1) == 314
    assert st.paired_difference(st.paired_trials(0.02, 0), 0, 0, 0).low > -0.02


def test_pass_hat_k_averages_over_tasks():
    assert st.pass_hat_k([(8, 10)], 3) == close(0.466667)
    assert st.pass_hat_k([(8, 10), (10, 10)], 3) == close(0.733333)
    assert st.pass_hat_k([(3, 3)], 3) == 1
    assert st.pass_hat_k([(8, 10), (2, 2)], 3) is st.pass_hat_k([], 1) is None


@pytest.mark.skipif("SURERUN_TEST_DATA" not in os.environ, reason="SURERUN_TEST_DATA names no recorded runs")
def test_pass_hat_k_matches_the_figures_published_with_tau_bench():
    rewards = defaultdict(list)
    for run in json.loads(Path(os.environ["SURERUN_TEST_DATA"], "tau-bench", "gpt-4o-trajectories.json").read_bytes()):
        rewards[run["task_id"]].append(run["reward"] == 1)
    tasks = [(sum(each), len(each)) for each in rewards.values()]
    assert [round(st.pass_hat_k(tasks, k), 3) for k in (1, 2, 3, 4)] == [0.420, 0.273, 0.220, 0.200]


def test_a_percentile_is_a_rank_rounded_half_to_even():
    assert [st.percentile(range(100, 0, -1), percent) for percent in (50, 95, 99)] == [51, 95, 99]
    assert [st.percentile(range(n), 50) for n in (19, 20, 22)] == [None, 10, 10]
    assert st.percentile(range(31), 95) == 28  # 28.5 exactly
    assert [st.settled_from(percent) for percent in (50, 95, 99)] == [20, 200, 2000]


def test_littles_law():
    assert st.in_flight(10, 4) == 40


def test_the_bootstrap_draws_scenarios_and_not_their_repeats():
    clusters = [Cluster(100, 100)] * 8 + [Cluster(0, 100)] * 2
    assert st.estimate(clusters) == 0.8
    assert st.bootstrap(clusters) == (0.5, 1.0)  # the binomial's quantiles for ten draws
    assert st.wilson(800, 1000).low > 0.77
    assert st.bootstrap(clusters, 0.7) == (0.7, 0.9)


def test_the_bootstrap_is_seeded():
    clusters = [Cluster(n * n % 17, 17 + n) for n in range(30)]
    assert st.bootstrap(clusters) == st.bootstrap(clusters) != st.bootstrap(clusters, seed=1)


def test_a_draw_with_costs_and_no_success_is_unbounded():
    assert st.bootstrap([Cluster(1, 1)] + [Cluster(1, 0)] * 4).high == inf


def test_the_bootstrap_of_a_difference_keeps_pairs_together():
    clusters = [(Cluster(n, 10), Cluster(n + 1, 10)) for n in range(8)]
    assert st.bootstrap_difference(clusters) == pytest.approx((0.1, 0.1))


def test_the_bootstrap_of_a_percentile_draws_scenarios_too():
    groups = [[1.0] * 10] * 9 + [[9.0] * 10]
    assert st.bootstrap_percentile(groups, 50) == (1, 1)
    assert st.bootstrap_percentile(groups, 95) == (1, 9)
