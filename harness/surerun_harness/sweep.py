"""The faults of a sweep: one for every phase and every worker boundary, at every step of a clean run."""

from collections.abc import Iterator, Mapping
from typing import get_args

from surerun_harness.faults import EFFECTS, FaultSpec, Phase, Trigger
from surerun_harness.rig.recorder import Occasion

_WAYS = {
    "tool": [{"effect": "timeout", "phase": phase} for phase in get_args(Phase)],
    "worker": [{"effect": effect} for effect in EFFECTS["worker"]],
    "gateway": [{"effect": "error", "phase": p} for p in ("after_dispatch_before_commit", "after_commit_before_ack")],
    "model": [{"effect": "cut_stream"}],
}


def faults_at(occasions: Mapping[Occasion, int], tool: str | None = None) -> Iterator[FaultSpec]:
    """A rerun is the clean run up to its fault, so the occasion that the trigger counts to is sure to come.

    With `tool`, only that tool's calls are swept.
    """
    for (kind, of_tool, boundary), count in occasions.items():
        if (of_tool != tool) if tool else (bool(of_tool) != (kind == "tool")):
            continue
        target = {"target": f"tool:{of_tool}"} if kind == "tool" else {"target": kind, "params": {"tool": tool}}
        for nth in range(1, count + 1):
            for how in _WAYS.get(kind, ()):
                yield FaultSpec.model_validate({**target, **how, "boundary": boundary, "trigger": Trigger(nth=nth)})
