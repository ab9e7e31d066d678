"""The drill's figures and its plot."""

import math
from itertools import accumulate
from pathlib import Path

from surerun_harness.drills.drill import Result, Stage
from surerun_harness.drills.serving.callers import REFUSED, Request

_USEFUL_SECONDS = 3


def measure(stage: Stage, requests: list[Request]) -> None:
    first, *requests = requests
    stage.measure("cold_start_seconds", first.first_token)
    for phase in ("single", "burst"):
        sent = [request for request in requests if request.phase == phase]
        answered = [request for request in sent if request.answered]
        latencies = {
            "first_token": [request.first_token for request in answered],
            "inter_token": [gap for request in answered if (gap := request.inter_token)],
        }
        for name, values in latencies.items():
            for percent in (50, 95) if values else ():
                nearest_rank = sorted(values)[math.ceil(len(values) * percent / 100) - 1]
                stage.measure(f"{phase}_{name}_p{percent}_ms", round(1000 * nearest_rank))
        in_time = sum(request.first_token <= _USEFUL_SECONDS for request in answered)
        stage.measure(f"{phase}_first_token_within_3s_share", in_time / len(sent))
    tokens = [request.input_tokens for request in requests if request.answered]
    stage.measure("shortest_prompt_tokens", min(tokens, default=0))
    stage.measure("longest_prompt_tokens", max(tokens, default=0))
    stage.measure("most_waiting", max(_waiting(requests)[1]))
    stage.measure("requests", 1 + len(requests))
    stage.measure("answered", 1 + len(tokens))
    stage.measure("refused", sum(request.error == REFUSED for request in requests))
    stage.measure("failed", sum(request.error not in ("", REFUSED) for request in requests))


def _waiting(requests: list[Request]) -> tuple[list[float], list[int]]:
    """Over time, the admitted requests that have no token yet: in the queue, or being read by an engine."""
    admitted = [request for request in requests if request.error != REFUSED]
    changes = sorted(change for each in admitted for change in ((each.sent, 1), (each.sent + each.first_token, -1)))
    return [at for at, _ in changes], list(accumulate(change for _, change in changes))


def plot(result: Result, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    requests, samples = [Request(**each) for each in result.series["requests"][1:]], result.series["replicas"]
    answered = [request for request in requests if request.answered]
    figure = Figure((10, 8), dpi=110, layout="constrained")
    machine = result.to_json()["machine"]
    figure.suptitle(f"P16: SmolLM2-135M on llama.cpp under Ray Serve, on {machine['cores']} CPU cores")
    panels = first, gaps, queue, replicas = figure.subplots(4, sharex=True, height_ratios=(3, 2, 2, 1.5))

    dots = first.scatter(
        [request.sent + request.first_token for request in answered],
        [request.first_token for request in answered],
        c=[request.input_tokens for request in answered],
        s=16,
    )
    figure.colorbar(dots, ax=first, label="Prompt tokens", pad=0.01)
    timed = [request for request in answered if request.inter_token]
    gaps.scatter([each.ended for each in timed], [1000 * (each.inter_token or 0) for each in timed], s=12)
    queue.step(*_waiting(requests), where="post", label="without a token yet")
    refused = [request.ended for request in requests if request.error == REFUSED]
    failed = [request.ended for request in requests if request.error not in ("", REFUSED)]
    queue.plot(refused, [0] * len(refused), "|", color="tab:orange", ms=12, label=f"refused ({len(refused)})")
    queue.plot(failed, [1] * len(failed), "x", color="tab:red", ms=8, mew=2, label=f"failed ({len(failed)})")
    times, running = [each["at"] for each in samples], [each["running"] for each in samples]
    stopping = [each["stopping"] for each in samples]
    replicas.stackplot(times, running, stopping, labels=("running", "stopping"), step="post", alpha=0.7)
    replicas.set_xlabel("Seconds")

    for panel, label in zip(panels, ("First token (s)", "Between tokens (ms)", "Requests", "Replicas"), strict=True):
        panel.set(ylabel=label, ylim=(0, None))
        panel.spines[["top", "right"]].set_visible(False)
        for _, at in result.series["marks"]:
            panel.axvline(at, color="grey", linestyle=":", linewidth=1)
    for panel in (queue, replicas):
        panel.yaxis.set_major_locator(MaxNLocator(4, integer=True))
        panel.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=3, frameon=False, borderpad=0)
    for name, at in result.series["marks"]:
        first.annotate(name, (at, 1.02), xycoords=("data", "axes fraction"), ha="center")
    figure.savefig(path)
