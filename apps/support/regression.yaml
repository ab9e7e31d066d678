# A seeded regression: somebody "simplified" the credit policy, and lost the role, the approval and the cap.
kind: Policy
name: credits
rules:
  - name: small
    maximum_amount: {of: args.amount, limit: 100}
