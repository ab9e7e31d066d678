"""The model gateway: providers, their credentials, and the budget ledger."""
