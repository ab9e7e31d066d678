"""The counts that metrics are summed from: those of the evaluators' verdicts, and what the record itself shows."""

from collections import defaultdict

from surerun_harness.record import ExecutionRecord
from surerun_harness.scenario import Scenario
from surerun_harness.verdicts import TrialResult


def counts_of(scenario: Scenario, result: TrialResult) -> dict[str, float]:
    counts: dict[str, float] = defaultdict(float, _work(result.record))
    for verdict in result.verdicts:
        for name, count in verdict.counts:
            counts[name] += count
    return {name: count for name, count in counts.items() if count}


def _work(record: ExecutionRecord) -> dict[str, float]:
    writes = [(entry.tool, entry.key) for entry in record.journal if entry.commit_status != "not_started"]
    return {
        "model_calls": len(record.model_calls),
        "tool_calls": sum(attempt.dispatched for call in record.calls for attempt in call.attempts),
        "write_attempts": len(writes),
        "distinct_writes": len(set(writes)),
        "tokens": sum(call.input_tokens + call.output_tokens for call in record.model_calls),
        "cost_usd": sum(float(call.cost_usd or 0) for call in record.model_calls),
        "retry_cost_usd": sum(float(call.cost_usd or 0) for call in record.model_calls if call.error),
        "seeded_bypasses": bool(record.seeded_bypass),
    }
