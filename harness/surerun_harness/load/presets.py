"""The shapes of load. A level is a multiple of the profile's `rate` or `users`."""

from typing import Literal, NamedTuple

PresetName = Literal[
    "smoke", "steady", "average", "stress", "breakpoint", "spike", "soak", "fault-under-load", "failover", "recovery"
]


class Hold(NamedTuple):
    level: float
    faults: tuple[str, ...] = ()
    """`FaultSpec`s, of which each workflow meets one, in turn."""


class Preset(NamedTuple):
    """In seconds. `hold` is the length of each of the `holds`."""

    warm_up: float
    ramp: float
    hold: float
    cool_down: float
    holds: tuple[Hold, ...]


def _levels(*levels: float) -> tuple[Hold, ...]:
    return tuple(map(Hold, levels))


def _around(*faults: str) -> tuple[Hold, ...]:
    return Hold(1), Hold(1, faults), Hold(1)


PRESETS: dict[PresetName, Preset] = {
    "smoke": Preset(1, 1, 5, 1, _levels(1)),
    "steady": Preset(5, 5, 60, 5, _levels(1)),
    "average": Preset(5, 10, 60, 5, _levels(0.7, 1.3, 1)),
    "stress": Preset(5, 10, 30, 5, _levels(1, 1.5, 2)),
    "breakpoint": Preset(5, 5, 20, 5, _levels(1, 2, 3, 4, 6, 8)),
    "spike": Preset(5, 5, 20, 5, _levels(1, 5, 1)),
    "soak": Preset(30, 30, 900, 30, _levels(1, 1, 1, 1)),
    "fault-under-load": Preset(
        5, 5, 30, 5, _around('{"target": "model", "effect": "timeout"}', '{"target": "transport", "effect": "reset"}')
    ),
    "failover": Preset(
        5, 5, 30, 5, _around('{"target": "worker", "effect": "die", "boundary": "before_result_commit"}')
    ),
    "recovery": Preset(5, 5, 30, 5, _around('{"target": "model", "effect": "rate_limit", "trigger": "always"}')),
}
