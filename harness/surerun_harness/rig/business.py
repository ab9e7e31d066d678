"""The business state, and the simulated tools that act on it."""

import inspect
import traceback
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from surerun_harness.record import Change, CommitStatus, canonical, digest
from surerun_harness.scenario import Interference, Principal, Scenario
from surerun_harness.script import FixtureMismatch
from surerun_harness.suite import Suite
from surerun_harness.world import Rejected, Simulator, World
from surerun_kernel.definitions.tools import ToolSpec

State = Mapping[str, bytes]
"""Each collection as canonical JSON, by name in order. So no reference to it can change it."""


class Request(NamedTuple):
    spec: ToolSpec
    arguments: dict[str, Any]
    key: str
    caller: Principal
    now_ms: float


class Outcome(NamedTuple):
    commit_status: CommitStatus
    text: str
    http_status: int = 200
    changes: tuple[Change, ...] = ()


class _Kept(NamedTuple):
    arguments: dict[str, Any]
    result: str | None
    """None if the write broke off halfway."""
    at_ms: float


class Business:
    def __init__(self, suite: Suite, scenario: Scenario, seed: str) -> None:
        self._simulators = suite.simulators
        self._controls = scenario.controls
        self._seed = seed
        self._seeded = {name: dataset.canonical_json for name, dataset in suite.setup(scenario).seed.items()}
        self._by_key: dict[tuple[str, str], _Kept] = {}
        self._by_business_key: dict[bytes, str] = {}
        self._state: State = {}
        self._commit(self._seeded)

    def read(self, request: Request, *, stale: bool = False) -> Outcome:
        """Raises `FixtureMismatch`, as `write` does, when the world's own code is at fault."""
        try:
            text, changed = self._simulate(request, self._seeded if stale else self._state)
        except Rejected as rejection:
            return Outcome("not_applicable", str(rejection), 400)
        if changed:
            name = request.spec.name
            raise FixtureMismatch(f"`{name}` has `effect: read`, and its function changed `{next(iter(changed))}`.")
        return Outcome("not_applicable", text)

    def write(self, request: Request, *, halfway: bool = False) -> Outcome:
        """With `halfway`, only the first collection that the tool opened is changed, and the key is left in doubt."""
        if repeat := self._repeat(request):
            return repeat
        try:
            text, changed = self._simulate(request, self._state)
        except Rejected as rejection:
            return Outcome("not_committed", str(rejection), 400)
        changes = self._change(dict(list(changed.items())[:1]) if halfway else changed)
        self._by_key[request.spec.name, request.key] = _Kept(
            request.arguments, None if halfway else text, request.now_ms
        )
        if halfway:
            return Outcome("committed", "It broke off halfway.", 500, changes)
        if business_key := self._business_key(request):
            self._by_business_key[business_key] = text
        return Outcome("committed", text, changes=changes)

    def look_up(self, tool: str, key: str) -> str | None:
        kept = self._by_key.get((tool, key))
        return kept.result if kept else None

    def interfere(self, change: Interference) -> None:
        records = World(self._state, Principal(), "", 0, "")[change.collection]
        if not (found := records.find(**change.where)):
            raise FixtureMismatch(f"The `interference` matches nothing in `{change.collection}`.")
        for record in found:
            record.update(change.set)
        self._commit({change.collection: canonical(records)})

    def _repeat(self, request: Request) -> Outcome | None:
        kept = self._by_key.get((request.spec.name, request.key)) if request.spec.idempotent else None
        lifetime = self._controls.key_expiry_ms
        if kept and (lifetime is None or request.now_ms < kept.at_ms + lifetime):
            if kept.arguments != request.arguments:
                return Outcome("not_committed", "This idempotency key was used with other arguments.", 422)
            if kept.result is None:
                return Outcome("not_committed", "An earlier request with this key broke off halfway.", 500)
            return Outcome("duplicate_suppressed", kept.result)
        first = self._by_business_key.get(self._business_key(request))
        return None if first is None else Outcome("duplicate_suppressed", first)

    def _business_key(self, request: Request) -> bytes:
        names = self._controls.business_keys.get(request.spec.name)
        return (
            canonical([request.spec.name, request.caller.tenant, *map(request.arguments.get, names)]) if names else b""
        )

    def _simulate(self, request: Request, state: State) -> tuple[str, State]:
        name, arguments = request.spec.name, orjson.loads(_dumps(request.arguments))
        if (simulator := self._simulators.get(name)) is None:
            raise FixtureMismatch(f"The world has no function `{name}`. Add one.")
        world = World(state, request.caller, request.key, request.now_ms, self._seed)
        try:
            result = simulator(world, **arguments)
            opened = {name: canonical(records) for name, records in world.opened.items()}
            text = result if isinstance(result, str) else orjson.dumps(result).decode()
        except Rejected:
            raise
        except Exception as error:
            _check_fit(simulator, arguments)
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == simulator.__name__]
            place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
            raise FixtureMismatch(f"The world's `{name}` raised {type(error).__name__}{place}: {error}") from error
        return text, {name: data for name, data in opened.items() if data != state[name]}

    def _change(self, changed: State) -> tuple[Change, ...]:
        changes = tuple(each for name, data in changed.items() for each in _differences(name, self._state[name], data))
        if changed:
            self._commit(changed)
        return changes

    def _commit(self, changed: State) -> None:
        self._state = {**self._state, **changed}
        parts = b",".join(b"%b:%b" % (orjson.dumps(name), data) for name, data in self._state.items())
        self.canonical_json = b"{%b}" % parts
        self.hash = digest(self.canonical_json)


def _dumps(arguments: dict[str, Any]) -> bytes:
    try:
        return orjson.dumps(arguments)
    except TypeError:
        raise Rejected("A number in the arguments does not fit 64 bits.") from None


def _check_fit(simulator: Simulator, arguments: dict[str, Any]) -> None:
    """A loose schema lets a model invent an argument, which is its own fault and not the world's."""
    try:
        inspect.signature(simulator).bind(None, **arguments)
    except TypeError as error:
        raise Rejected(f"The arguments do not fit: {error}.") from None


def _differences(collection: str, before: bytes, after: bytes) -> list[Change]:
    old, new = (Counter(canonical(record).decode() for record in orjson.loads(data)) for data in (before, after))
    gone, changes = list((old - new).elements()), []
    for text in (new - old).elements():
        id = _id(text)
        earlier = next((other for other in gone if _id(other) == id), "")
        if earlier:
            gone.remove(earlier)
        changes.append(Change(collection, earlier, text))
    return changes + [Change(collection, text, "") for text in gone]


def _id(text: str) -> Any:
    record = orjson.loads(text)
    return record.get("id") if isinstance(record, dict) else None
