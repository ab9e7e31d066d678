"""The reliability harness: it runs an app on the production loop and gateways, and judges what it did.

    suite = load_suite("apps/support/suite.yaml")
    scenario = suite.scenario("golden-billing-incident-001")
    record = run_trial(suite, scenario, check=evaluators.invariants(scenario))
    result = evaluators.evaluate(suite, scenario, record)

| Part | Modules | Job |
|---|---|---|
| what a user writes | `scenario`, `expectations`, `faults`, `script`, `world` | the shapes, and nothing that runs |
| loading | `suite`, `loading` | files to a `Suite`, or a `ScenarioLoadError` |
| the engine | `trial`, `sweep`, `live`, `serving`, `rig/` | a scenario to an `ExecutionRecord` |
| what is judged | `record`, `verdicts` | the evidence of one trial, and the words for judging it |
| judging a trial | `evaluators/`, `judge` | a record to a `TrialResult`; the advisory model judge |
| judging a release | `statistics`, `gate`, `scorecard` | results to metrics, a decision and its document |
| driving | `runner`, `report`, `load` | many trials; what a person reads; many trials at once |
| starting out | `scaffolding/`, `json_schemas`, `pytest_plugin` | `surerun init`; editors; suites as tests |
| the real stack | `clusters/`, `scripted/`, `drills/`, `tenants` | real processes, broken on purpose |

This module imports nothing, so that each command pays only for what it uses.
"""
