"""Webhooks for the runs of apps that have `notify`."""
