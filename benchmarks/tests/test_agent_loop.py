import json
import subprocess
import sys

import aiohttp
import pytest
from benchmarks import measures, mock, processes
from benchmarks.agent_loop import Results
from benchmarks.measures import Bench
from benchmarks.workload import Refused, Task


def test_the_benchmark_passes_its_own_checks_on_a_real_stack():
    options = "--profile=embedded --mix=mixed --rounds=1 --seconds=0 --warm-up=0 --chunks=3 --no-peer --no-storage"
    command = [sys.executable, "-m", "benchmarks.agent_loop", "--json", *options.split()]
    done = subprocess.run(command, cwd=processes.ROOT, stdout=subprocess.PIPE)
    result = json.loads(done.stdout)

    # Only keeping up depends on how busy this machine is.
    assert [refusal for refusal in result["refusals"] if "had not caught up" not in refusal] == []
    assert result["medians"]["embedded mixed"].keys() >= {"lone_p50_ms"}
    assert result["refusals"] or result["medians"]["embedded mixed"].keys() >= {"steps_per_s", "cpu_ms.postgres"}


class OneStep:
    """Reports one run of one step, for which it calls the model `calls` times."""

    def __init__(self, url, calls, lagging):
        self.pids = {}
        self._url, self._calls, self._lagging = url, calls, lagging

    async def drive(self, load):
        async with aiohttp.ClientSession(self._url) as http:
            for _ in range(self._calls):
                (await http.post("/v1/chat/completions", json={})).release()
        return [1]

    async def behind(self):
        return self._lagging


@pytest.mark.parametrize(
    ("calls", "lagging", "reason"),
    [(0, None, "The mock counted"), (2, None, "The mock counted"), (1, "list of runs", "list of runs had not caught")],
)
async def test_a_skipped_or_repeated_call_or_a_lagging_consumer_refuses_the_figure(calls, lagging, reason, monkeypatch):
    monkeypatch.setattr(measures, "KEEP_UP_SECONDS", 0)
    async with mock.serving(chunks=1) as server:
        with pytest.raises(Refused, match=reason):
            await Bench(OneStep(server.url, calls, lagging), server).throughput(Task(steps=1), 0)


def test_a_ratio_compares_within_a_round_and_leaves_out_what_was_refused():
    results = Results()
    results.rounds = [
        {"dbos": {"steps_per_s": 100}, "ours": {"steps_per_s": 300}},
        {"dbos": {"steps_per_s": 400}, "ours": {"steps_per_s": 400}},
        {"dbos": {"steps_per_s": 50}, "ours": {}},
    ]

    assert results.medians()["ours"] == {"steps_per_s": 350, "ratio": 2}
