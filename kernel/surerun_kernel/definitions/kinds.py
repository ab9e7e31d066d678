"""The kinds of definition.

A `...Spec` is the part that a release pins. The rest (addresses, credentials and prices) is a binding, which can
change without making a new release.
"""

from typing import get_args

from surerun_kernel.definitions.apps import App
from surerun_kernel.definitions.models import Budget, Model, RateLimit
from surerun_kernel.definitions.policies import Policy
from surerun_kernel.definitions.schedules import Schedule
from surerun_kernel.definitions.tools import Tool

Definition = Model | Budget | RateLimit | Tool | Policy | App | Schedule
KINDS: dict[str, type[Definition]] = {kind.__name__: kind for kind in get_args(Definition)}
