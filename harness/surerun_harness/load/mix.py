"""Which scenario each workflow plays, and for whom."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from surerun_harness.load.profile import LoadProfile, WorkloadMix
from surerun_harness.scenario import Scenario
from surerun_harness.suite import Suite
from surerun_kernel.errors import Invalid

_KINDS: dict[str, tuple[Callable[[Scenario], object], str]] = {
    "fault": (lambda each: any(fault.kind != "sweep" for fault in each.controls.faults), "has `controls.faults`"),
    "long_context": (lambda each: each.category == "long_context", "has that category"),
    "multi_turn": (lambda each: len(each.stimulus) > 1, "has several turns"),
    "sensitive": (
        lambda each: "sensitive" in each.tags or each.trusted_environment.approvals,
        "has that tag, or approvals",
    ),
}


class Job(NamedTuple):
    scenario: Scenario
    tenant: str | None
    account: str | None


def shares_of(suite: Suite, mix: WorkloadMix, timeout: float) -> dict[str, float]:
    """Each scenario's share of the workflows. Raises `Invalid` for a mix that the suite cannot supply."""
    chosen = _chosen(suite, mix, timeout)
    rest = {each.id: mix.weights.get(each.id, 1.0) for each in chosen}
    shares: dict[str, float] = {}
    for kind, share in mix.shares:
        fits, how = _KINDS[kind]
        own = {each.id: rest.pop(each.id) for each in chosen if share is not None and each.id in rest and fits(each)}
        if share and not own:
            raise Invalid(f"The mix gives `{kind}` a share, but no scenario that is left {how}. Add one.")
        shares |= _scaled(own, share)
    left = 1 - sum(shares.values())
    if left > 1e-9 and not rest:
        raise Invalid(f"No scenario is left for {left:.0%} of the workflows. Add one, or raise the mix's shares.")
    return {id: share for id, share in (shares | _scaled(rest, left)).items() if share > 1e-9}


def jobs(suite: Suite, profile: LoadProfile) -> Callable[[], Job]:
    mix, random = profile.mix, Random(f"mix/{profile.seed}")
    shares = shares_of(suite, mix, profile.timeout)
    scenarios, weights = [suite.scenario(id) for id in shares], list(shares.values())

    def draw() -> Job:
        tenant, account = (random.choice(names) if names else None for names in (mix.tenants, mix.accounts))
        return Job(random.choices(scenarios, weights)[0], tenant, account)

    return draw


def _chosen(suite: Suite, mix: WorkloadMix, timeout: float) -> list[Scenario]:
    """No deadline bounds the pauses between turns, and in real time an hour's pause takes an hour."""
    slow = {each.id for each in suite.scenarios if sum(turn.after_ms for turn in each.stimulus) > timeout * 1000}
    if asked := sorted(slow & mix.weights.keys()):
        raise Invalid(f"Scenario `{asked[0]}` pauses for longer than the profile's `timeout`. Raise that, or drop it.")
    usual = [each for each in suite.scenarios if not each.self_test and each.id not in slow]
    return [suite.scenario(id) for id in mix.weights] or usual


def _scaled(weights: dict[str, float], share: float) -> dict[str, float]:
    total = sum(weights.values())
    return {id: share * weight / total for id, weight in weights.items()}
