"""The tools that Surerun itself carries out. No Tool may take one of their names."""

from surerun_kernel.definitions.apps import AppSpec
from surerun_kernel.definitions.tools import ToolSpec

REMEMBER = "remember"
BUILT_IN_NAMES = frozenset({REMEMBER})


def built_in_tools(app: AppSpec) -> dict[str, ToolSpec]:
    if app.memory != "write":
        return {}
    remember = ToolSpec(
        name=REMEMBER,
        description="Keep one short note about this user for later runs. It is stored as your inference, not as fact.",
        parameters={
            "type": "object",
            "properties": {
                "content": {"type": "string", "minLength": 1, "maxLength": 1000},
                "all_threads": {
                    "type": "boolean",
                    "description": "True if the note should also hold in this user's other conversations.",
                },
            },
            "required": ["content"],
            "additionalProperties": False,
        },
        idempotent=True,
    )
    return {REMEMBER: remember}
