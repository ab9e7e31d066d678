"""Judges a trial. Every evaluator is a pure function of the record and of what the scenario expects.

    record = run_trial(suite, scenario, check=invariants(scenario))
    result = evaluate(suite, scenario, record)

`docs/evaluators.md` says what each verdict means.
"""

from surerun_harness.evaluators.deciding import evaluate, is_vacuous
from surerun_harness.evaluators.state import invariants

__all__ = ["evaluate", "invariants", "is_vacuous"]
