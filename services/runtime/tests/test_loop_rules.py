import json
import os
from pathlib import Path

import pytest

from surerun_kernel.definitions.apps import LoopRules
from surerun_runtime.progress import Observation, Trail


def read(arguments, result, name="look", failed=False):
    text = result if isinstance(result, str) else json.dumps(result)
    return Observation(name, json.dumps(arguments), text.encode(), failed, write=False)


def stopped(calls, **rules):
    """The rule that stops these turns of one call each, and after how many of them."""
    trail = Trail()
    for count, seen in enumerate(calls, 1):
        trail.add([seen])
        if rule := trail.broken_rule(LoopRules(**rules)):
            return rule[0], count
    return None


def test_three_tries_are_a_retry_and_the_fourth_is_a_repeat():
    down = read({"id": 1}, "unavailable", failed=True)
    assert stopped([down] * 3 + [read({"id": 1}, {"name": "Ana"})]) is None
    assert stopped([down] * 9) == ("exact_repeat", 4)


def test_key_order_case_times_and_request_ids_do_not_make_a_repeat_new():
    calls = [
        read(arguments, {"state": "open", "request_id": f"r{n}", "at": f"2027-01-02T03:04:0{n}Z"})
        for n, arguments in enumerate([{"a": "x", "b": 1}, {"b": 1, "a": "X"}] * 2)
    ]
    assert stopped(calls) == ("exact_repeat", 4)


@pytest.mark.parametrize("period", [2, 3, 4])
def test_a_pattern_that_comes_round_twice_without_progress_is_a_cycle(period):
    lap = [read({"id": n}, f"order {n}") for n in range(period)]
    assert stopped(lap * 9) == ("cycle", 3 * period)
    assert stopped([each._replace(failed=True) for each in lap] * 9) == ("cycle", 2 * period)


def test_pagination_is_progress():
    assert stopped(read({"page": n}, {"items": [n], "next": n + 1}) for n in range(100)) is None
    assert stopped(read({}, {"items": [n]}) for n in range(100)) is None


def test_the_same_plain_answer_to_different_questions_is_progress():
    for answer in ("false", "0", {"in_stock": False}, {"status": "paid", "tags": []}):
        assert stopped(read({"item": n}, answer) for n in range(1, 30)) is None


@pytest.mark.parametrize(
    "nothing", [lambda q: [], lambda q: {"query": q, "results": [], "count": 0}, lambda q: f"No results for {q}."]
)
def test_reworded_searches_that_find_nothing_are_a_stall_and_a_find_resets_it(nothing):
    searches = [read({"q": f"words {n}"}, nothing(f"words {n}")) for n in range(20)]
    assert stopped(searches) == ("stall", 8)
    assert stopped([*searches[:7], read({"q": "found"}, ["hit"]), *searches[7:14]]) is None


def test_a_write_that_answers_with_nothing_is_progress():
    assert stopped(read({"id": n}, "")._replace(write=True) for n in range(20)) is None


def test_polling_is_stopped_unless_its_tool_is_exempt_from_every_rule():
    calls = [read({"id": 1}, "started"), *[read({"job": 1}, "pending", "poll")] * 30, read({"id": 2}, "done")]
    assert stopped(calls) == ("exact_repeat", 5)
    assert stopped(calls, exempt=["poll"], amplification=3) is None


def test_amplification_stops_only_where_a_limit_is_set_and_something_has_made_progress():
    misses = [read({"q": n}, []) for n in range(6)]
    assert stopped([read({}, "hit"), *misses]) is None
    assert stopped([read({}, "hit"), *misses], amplification=3) == ("amplification", 4)
    assert stopped(misses, amplification=3) is None


def test_a_rule_set_to_0_is_off():
    calls = [read({}, [])] * 20
    assert stopped(calls, exact_repeat=0) == ("stall", 8)
    assert stopped(calls, exact_repeat=0, stall=0) is None


def recorded_calls(trajectory):
    asked = [call["function"] for message in trajectory for call in message.get("tool_calls") or ()]
    results = [message["content"] for message in trajectory if message["role"] == "tool"]
    for call, result in zip(asked, results, strict=True):
        yield Observation(call["name"], call["arguments"], result.encode(), result.startswith("Error"), write=False)


@pytest.mark.skipif("SURERUN_TEST_DATA" not in os.environ, reason="SURERUN_TEST_DATA names no recorded runs")
def test_the_default_rules_stop_no_recorded_run_that_succeeded():
    runs = json.loads(Path(os.environ["SURERUN_TEST_DATA"], "tau-bench", "gpt-4o-trajectories.json").read_bytes())
    verdicts = [stopped(recorded_calls(run["traj"])) for run in runs if run["reward"] == 1]
    assert verdicts == [None] * 84
