"""A run's statuses, as events spell them."""

from surerun.v1.runs_pb2 import RunStatus

STATUS_NUMBERS = {name.removeprefix("RUN_STATUS_").lower(): number for name, number in RunStatus.items()}
STATUS_NAMES = {number: name for name, number in STATUS_NUMBERS.items()}

ENDED = frozenset({"succeeded", "failed", "cancelled"})
WAITING_ON_A_PERSON = frozenset({"approval_wait", "needs_attention"})
