"""Which Model gets a call next: by weight, then the fallbacks in order, and those that keep failing last."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from cachetools import LRUCache

from surerun_kernel.clock import SECOND, Clock
from surerun_kernel.definitions.models import ModelSpec
from surerun_model_gateway.calls import Target
from surerun_model_gateway.providers.abstract import ProviderError

FAILURES_TO_OPEN = 5
OPEN_SECONDS = 10

_LASTING_FAULTS = {"provider_auth", "provider_quota", "provider_unreachable", "address_forbidden", "model_not_allowed"}


def is_targets_fault(error: ProviderError) -> bool:
    """Another target may do better. Any other error is the request's own, and says nothing of the target's health."""
    return error.retryable or error.code in _LASTING_FAULTS


@dataclass(slots=True)
class _Circuit:
    failures: int = 0
    """In a row."""
    probe_at: int = 0


class Router:
    """Circuits are this replica's own. An open one diverts calls and never refuses one: it is the last resort."""

    def __init__(self, clock: Clock, random: Random) -> None:
        self._clock = clock
        self._random = random
        self._circuits: LRUCache[tuple[object, ...], _Circuit] = LRUCache(100_000)

    def route(self, first: Target, find: Callable[[str], Target | None]) -> list[Target]:
        """The weights and fallbacks of the Models that `first` names are not followed."""
        spec = first.spec
        if not (spec.weights or spec.fallbacks):
            return [first]
        names = dict.fromkeys([*self._draw(spec), *spec.fallbacks])
        return [target for name in names if (target := first if name == spec.name else find(name))]

    def _draw(self, spec: ModelSpec) -> list[str]:
        """Weighted sampling without replacement, as a race of exponential clocks."""
        weights = {spec.name: 1, **spec.weights}
        return sorted(filter(weights.__getitem__, weights), key=lambda name: self._random.expovariate(weights[name]))

    def take(self, tenant: str, route: list[Target], failed: Sequence[str]) -> Target:
        """Removes the best target from the route. `failed` names a Model once for each time it failed this call."""
        if len(route) == 1:
            return route.pop()
        now = self._clock()

        def rank(place: int) -> tuple[int, bool]:
            circuit = self._circuits.get(_key(tenant, route[place]))
            return failed.count(route[place].spec.name), circuit is not None and circuit.probe_at > now

        target = route.pop(min(range(len(route)), key=rank))
        if (circuit := self._circuits.get(_key(tenant, target))) and 0 < circuit.probe_at <= now:
            circuit.probe_at = now + OPEN_SECONDS * SECOND  # this call is the probe, and the others stay away
        return target

    def answered(self, tenant: str, target: Target) -> None:
        if self._circuits:
            self._circuits.pop(_key(tenant, target), None)

    def failed(self, tenant: str, target: Target) -> None:
        circuit = self._circuits.setdefault(_key(tenant, target), _Circuit())
        circuit.failures += 1
        if circuit.failures >= FAILURES_TO_OPEN:
            circuit.probe_at = self._clock() + OPEN_SECONDS * SECOND


def _key(tenant: str, target: Target) -> tuple[object, ...]:
    return tenant, target.spec.name, target.spec.model, target.binding.base_url
