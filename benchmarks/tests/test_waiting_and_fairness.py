import json
import subprocess
import sys

from benchmarks import processes


def figures(name, options):
    command = [sys.executable, "-m", f"benchmarks.{name}", "--json", *options.split()]
    [found] = json.loads(subprocess.check_output(command, cwd=processes.ROOT))["figures"].values()
    return found


def test_no_worker_holds_a_run_that_waits_for_approval():
    found = figures("waiting", "--runs=20 --seconds=0.1 --approvals=2")
    assert (found["runs"], found["held"]) == (20, 0)
    assert found.keys() >= {"cpu.postgres", "resume_p95_ms"}


def test_the_fairness_benchmark_passes_its_own_checks():
    assert figures("fairness", "--model-ms=1 --lanes=10 --seconds=0.1").keys() >= {"ratio", "flood_beside"}
