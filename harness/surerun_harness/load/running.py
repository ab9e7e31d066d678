"""Runs one load in one mode. Nothing leaves the process unless `live` is given, and the profile has its own part."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from surerun_harness.faults import FaultSpec
from surerun_harness.load import mix
from surerun_harness.load.generator import Ended, Generator, Stop, Target
from surerun_harness.load.profile import Label, LiveRun, LoadProfile
from surerun_harness.load.report import LoadReport, report_of
from surerun_harness.load.rig import Rig
from surerun_harness.scorecard import evaluators_version
from surerun_harness.suite import Suite
from surerun_kernel import virtual_time
from surerun_kernel.definitions.models import Model
from surerun_kernel.errors import Invalid

_Generate = Callable[[Target], Coroutine[Any, Any, Generator]]


def run_load(
    suite: Suite,
    profile: LoadProfile,
    label: Label = "A1",
    *,
    live: bool = False,
    url: str | None = None,
    on_end: Callable[[], object] = lambda: None,
) -> LoadReport:
    """Raises `Invalid` before anything has run. `url` is mode C's stack. `on_end` is called after each workflow."""
    if problem := next(profile.problems(), None):
        raise Invalid(f"The load profile: {problem[1]}")
    if (label == "C") != bool(url):
        raise Invalid("Mode C, and no other, runs on a stack, and it has no default one. Name it with --url.")
    permit = _permit(suite, profile, live) if label in ("B", "C") else None
    draw, wall, cpu = mix.jobs(suite, profile), time.perf_counter(), time.process_time()

    async def generate(target: Target) -> Generator:
        async def counted(job: mix.Job, number: int, faults: Sequence[FaultSpec]) -> Ended:
            ended = await target(job, number, faults)
            on_end()
            return ended

        await (load := Generator(profile, draw, counted, live=permit is not None)).run()
        return load

    spent = None
    if permit is None:
        load = (virtual_time.run if label == "A1" else asyncio.run)(generate(Rig(suite, profile, label)))
    elif url:
        load, spent = asyncio.run(_on_stack(suite, profile, permit, url, generate))
    else:
        load, spent = _on_model(suite, profile, permit, generate)
    logical = load.seconds if label == "A1" else None
    seconds = {"logical": logical, "wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
    return report_of(load, profile, label, seconds, _versions(suite), spent)


def _permit(suite: Suite, profile: LoadProfile, live: bool) -> LiveRun:
    model, stages = suite.manifest.model.model, {stage.name for stage in profile.stages()}
    if not live:
        raise Invalid(f"This load calls the model {model} for real, and may cost money. Pass --live to allow it.")
    if profile.live is None:
        raise Invalid(
            "A live load needs a profile with `live`: its `model`, `sanitized_data`, `max_rate` and `budget`."
        )
    if profile.live.model != model:
        raise Invalid(
            f"The profile's `live.model` is {profile.live.model}, but the app would call {model}. Correct one."
        )
    if "max_in_flight" not in profile.model_fields_set:
        raise Invalid("A live load has no default concurrency. Set `max_in_flight` in the profile.")
    if "ramp" not in stages and not profile.trace:
        raise Invalid("A live load starts slowly. Give it a `ramp` above 0.")
    return profile.live


def _on_model(suite: Suite, profile: LoadProfile, permit: LiveRun, generate: _Generate) -> tuple[Generator, float]:
    from surerun_harness.live import CapReached, Live

    budget = permit.budget
    with Live(
        suite, max_cost_usd=budget.cost_usd, max_model_calls=budget.model_calls, max_tokens=budget.tokens
    ) as agent:
        rig = Rig(suite, profile, "B", agent)

        async def capped(job: mix.Job, number: int, faults: Sequence[FaultSpec]) -> Ended:
            try:
                return await rig(job, number, faults)
            except CapReached as cap:
                raise Stop(str(cap)) from None

        return asyncio.run(generate(capped)), float(agent.spent.cost_usd)


async def _on_stack(
    suite: Suite, profile: LoadProfile, permit: LiveRun, url: str, generate: _Generate
) -> tuple[Generator, float]:
    from surerun_harness.load.stack import connected

    async with connected(suite, profile, permit, url) as stack:
        return await generate(stack), float(stack.spent["cost_usd"])


def _versions(suite: Suite) -> dict[str, str]:
    versions = {"release": suite.manifest.release, "world": suite.world_version, "evaluators": evaluators_version()}
    models = [each for each in suite.definitions.values() if isinstance(each, Model)]
    return versions | {f"price:{model.name}": model.price.version for model in models if model.price}
