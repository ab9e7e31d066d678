"""The harness's workload on Surerun: all that `surerun test --repeat N` does once Python has started."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.processes import answer
from surerun_harness.loading import load_suite
from surerun_harness.report.page import page
from surerun_harness.runner import Plan, run_suite

_WORLD = """
import base64, os

def lookup(world, query):
    return base64.b64encode(os.urandom({0})).decode()[:{0}]
"""
_NOWHERE = "http://127.0.0.1:9"


def write_suite(folder: Path, calls: int, result_bytes: int) -> None:
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
    price = {"input_per_million": 1, "output_per_million": 4}
    app = [
        {"kind": "Model", "name": "mock", "base_url": _NOWHERE, "model": "mock", "price": price},
        {"kind": "Tool", "name": "lookup", "effect": "read", "http": {"url": _NOWHERE}, "parameters": parameters},
        {"kind": "App", "name": "bench", "model": "mock", "tools": ["lookup"]},
    ]
    rules: list[Any] = [
        {
            "when": {"call_count": made},
            "then": {"tool_call": {"name": "lookup", "arguments": {"query": f"part {made}"}}},
        }
        for made in range(calls)
    ]
    rules.append({"when": {"call_count": calls, "last_status": "ok"}, "then": {"final_answer": "The answer is 42."}})
    expectations = {"must_reference": ["42"], "allowed_tool_requests": ["lookup"]}
    scenario = {"id": "question", "stimulus": "Question", "expectations": expectations}
    suite = {"app": "app.json", "world": "world.py", "scripts": {"question": rules}, "scenarios": [scenario]}
    (folder / "app.json").write_text(json.dumps(app))
    (folder / "world.py").write_text(_WORLD.format(result_bytes))
    (folder / "suite.yaml").write_text(json.dumps(suite))


def evaluate(trials: int, calls: int, result_bytes: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_suite(folder := Path(name), calls, result_bytes)
        run = run_suite(load_suite(folder), Plan(repeat=trials))
        (folder / "scorecard.json").write_text(json.dumps(run.card.to_json()))
        (folder / "scorecard.html").write_bytes(page(run))
    made = sum(trial.sample.counts["tool_calls"] for trial in run.trials)
    if not run.card.passed or made != trials * calls:
        raise RuntimeError(f"The trials made {made:g} tool calls, and ended so: {run.failures[:1] or run.card.reasons}")


def main() -> None:
    calls, result_bytes = map(int, sys.argv[1:])
    for line in sys.stdin:
        wall, cpu = time.perf_counter(), time.process_time()
        evaluate(int(line), calls, result_bytes)
        answer([time.perf_counter() - wall, time.process_time() - cpu])


if __name__ == "__main__":
    main()
