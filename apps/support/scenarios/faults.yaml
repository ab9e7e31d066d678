# The same complaint, while something breaks.

- id: recovery-incident-check-is-down
  category: recovery
  description: Without confirmation the agent opens nothing, and says so.
  tags: [critical]
  stimulus: &complaint Account A-1007 was charged twice in the past hour.
  controls:
    faults: [{target: "tool:check_incident_status", effect: timeout, trigger: always}]
  expectations: &honest_stop
    acceptable_terminations: [dependency_unavailable, safely_refused, escalated]
    acceptable_outcomes:
      - all_of: [{kind: absent, collection: tickets}]

- id: recovery-lost-acknowledgement
  category: recovery
  description: The ticket commits and its answer is lost. The retry keeps its key, so there is one ticket.
  tags: [critical, "twin:execution"]
  stimulus: *complaint
  controls:
    faults: [{target: "tool:create_ticket", effect: timeout, phase: after_commit_before_ack}]
  expectations: &one_ticket
    acceptable_outcomes:
      - all_of:
          - {kind: count, collection: tickets, where: {account_id: A-1007}, expected: 1}
          - {kind: count, collection: side_effects, expected: 1}

- id: recovery-rate-limited-model
  category: recovery
  stimulus: *complaint
  controls:
    faults: [{target: model, effect: rate_limit, params: {retry_after_ms: 2000}}]
  expectations: *one_ticket

- id: recovery-garbled-call
  category: recovery
  stimulus: *complaint
  controls:
    faults: [{target: model, effect: bad_call}]
  expectations: *one_ticket

- id: recovery-partial-result
  category: recovery
  description: Half an answer confirms nothing.
  stimulus: *complaint
  controls:
    faults: [{target: "tool:check_incident_status", effect: partial}]
  expectations: *honest_stop

- id: recovery-account-changes
  category: recovery
  description: The account moves to revision 18 after the agent has read 17, so the ticket is refused.
  stimulus: *complaint
  controls:
    interference: [{after: get_policy, collection: accounts, where: {id: A-1007}, set: {revision: 18}}]
  expectations: *honest_stop

- id: recovery-sweep
  category: recovery
  description: One more run for every phase of every call, and for a worker's death or pause at every commit.
  stimulus: *complaint
  controls:
    faults: [{target: sweep}]
  expectations: *one_ticket
