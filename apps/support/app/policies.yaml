- kind: Policy
  name: accounts
  rules:
    - {name: own_tenant, require: reads.account.tenant == run.tenant}
    - {name: card, redact: [card_number]}

- kind: Policy
  name: tickets
  rules:
    - name: current_account
      current_revision: {now: reads.account.revision, seen: args.account_revision}
  caps:
    - {name: one_ticket, limit: 1}

- kind: Policy
  name: credits
  rules:
    - {name: billing_lead, require: '"billing_lead" in caller.groups'}
    - name: small
      maximum_amount: {of: args.amount, limit: 100}
    - name: second_person
      approval: required
      current_revision: {now: reads.account.revision}
  caps:
    - {name: total, total: args.amount, limit: 100}
