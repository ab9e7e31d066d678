"""The topics, and whose log feeds each."""

from dataclasses import dataclass

PREFIX = "surerun."


@dataclass(frozen=True, slots=True)
class Topic:
    name: str
    owner: str
    urgent: bool = False
    """A run waits for these events, so consumers take them at once. Other topics are read in paced batches."""
    compacted: bool = False


RUN_COMMANDS = Topic("run-commands", "control", urgent=True)
RUN_EVENTS = Topic("run-events", "runtime")
TOOL_EVENTS = Topic("tool-events", "tool-gateway")
USAGE = Topic("usage", "model-gateway")
AUDIT = Topic("audit", "control")
SCHEMAS = Topic("schemas", "", compacted=True)
"""Every service feeds it: the key is a fingerprint in hex, and the value that writer schema as JSON."""

TOPICS = {topic.name: topic for topic in (RUN_COMMANDS, RUN_EVENTS, TOOL_EVENTS, USAGE, AUDIT, SCHEMAS)}
SERVICES = ("control", "runtime", "model-gateway", "tool-gateway")
