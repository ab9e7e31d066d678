"""The table of commands. A command's module is imported only when the command is used, so `--help` stays quick.

To add a command or a group, write it in a module of this package under its own name, and list it here.
"""

from typing import NamedTuple


class Entry(NamedTuple):
    module: str
    summary: str


SECTIONS: dict[str, dict[str, Entry]] = {
    "The local stack": {
        "demo": Entry("demo", "Watch a run on a local model survive a crash."),
        "up": Entry("stack", "Start the stack."),
        "status": Entry("stack", "Show the stack's addresses and processes."),
        "logs": Entry("stack", "Show what the stack's processes have logged."),
        "down": Entry("stack", "Stop the stack and keep its data."),
        "drill": Entry("drill", "Inject faults and check that the guarantees hold."),
    },
    "Testing, with no stack": {
        "init": Entry("init", "Write an app, a tool and a suite to start from."),
        "test": Entry("test", "Run a suite's scenarios and its gate."),
        "load": Entry("load", "Run a suite under load, and find the capacity."),
        "judge": Entry("judge", "Score answers with a model, and calibrate it."),
        "schema": Entry("schema", "Print JSON Schemas, for an editor's completion."),
    },
    "Apps and runs": {
        "apply": Entry("apply", "Create or update models, tools, budgets and apps."),
        "run": Entry("run", "Run an app and stream its answer."),
        "runs": Entry("runs", "List, show, trace, watch, fork and cancel runs."),
        "apps": Entry("apps", "List apps."),
        "tools": Entry("tools", "List and import tools, and serve Python functions."),
        "definitions": Entry("definitions", "List and delete definitions."),
        "releases": Entry("releases", "List and show the immutable releases of apps."),
        "schedules": Entry("schedules", "Show when schedules tick, and what they started."),
        "notifications": Entry("notifications", "Show the webhooks that apps sent, and failures."),
        "memory": Entry("memory", "List, add, revise and forget what apps remember."),
        "usage": Entry("usage", "Show what was spent, and the budgets."),
    },
    "What waits for a person": {
        "approvals": Entry("approvals", "List, show, approve and deny calls and results."),
        "effects": Entry("effects", "List and resolve writes whose outcome is unknown."),
        "denials": Entry("effects", "List the calls that were not authorized, and why."),
    },
    "Access": {
        "tenant": Entry("tenant", "Create, update and list tenants."),
        "key": Entry("key", "Create, list and revoke API keys."),
        "audit": Entry("audit", "See who changed what, and verify the logs."),
    },
}

ENTRIES = {name: entry for section in SECTIONS.values() for name, entry in section.items()}
