"""A run's limits on steps, calls and tokens. Near one, the model gets a last turn without tools to answer in."""

from surerun_kernel.definitions.manifest import Manifest
from surerun_runtime.state import Reason, RunState


def last_turn(state: RunState, manifest: Manifest) -> Reason | None:
    """Why the next turn must be the last: another call, and a turn to read its result, would not fit."""
    if not (manifest.tools or state.tool_calls):
        return None
    limits = manifest.app.limits
    if state.turn.number + 2 > limits.steps:
        return _steps(manifest)
    if limits.tool_calls and state.tool_calls >= limits.tool_calls:
        return _tool_calls(manifest)
    if limits.tokens and _tokens_used(state) + 2 * state.last_turn_tokens > limits.tokens:
        return _tokens(manifest)
    rule = state.trail.broken_rule(manifest.app.loops)
    return Reason(*rule) if rule else None


def spent(state: RunState, manifest: Manifest) -> Reason | None:
    """Why there can be no further turn at all. A turn costs at least what the one before it did."""
    limits = manifest.app.limits
    if len(state.exchanges) >= limits.steps:
        return _steps(manifest)
    if limits.tokens and _tokens_used(state) + state.last_turn_tokens > limits.tokens:
        return _tokens(manifest)
    return None


def refuses_call(state: RunState, manifest: Manifest, step: int, position: int) -> Reason | None:
    limits = manifest.app.limits
    if step >= limits.steps:
        return _steps(manifest)
    if limits.tool_calls and state.tool_calls + position >= limits.tool_calls:
        return _tool_calls(manifest)
    return None


def _tokens_used(state: RunState) -> int:
    return state.input_tokens + state.output_tokens


def _steps(manifest: Manifest) -> Reason:
    return Reason("step_limit", f"The run reached its limit of {manifest.app.limits.steps} steps (`limits.steps`).")


def _tool_calls(manifest: Manifest) -> Reason:
    limit = manifest.app.limits.tool_calls
    return Reason("tool_call_limit", f"The run reached its limit of {limit} tool calls (`limits.tool_calls`).")


def _tokens(manifest: Manifest) -> Reason:
    return Reason("token_limit", f"The run reached its limit of {manifest.app.limits.tokens} tokens (`limits.tokens`).")
