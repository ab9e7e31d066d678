import json
import subprocess
import sys

from benchmarks import processes


def test_the_harness_benchmark_passes_its_own_checks():
    command = [sys.executable, "-m", "benchmarks.harness", "--json", "--no-peer", "--samples=1", "--rounds=1"]
    done = subprocess.run(command, cwd=processes.ROOT, stdout=subprocess.PIPE, check=True)

    assert json.loads(done.stdout)["medians"]["surerun"].keys() == {"count", "per_s", "cpu_ms"}
