"""What the two gateways share: fences, credentials and the way out to the network."""
