"""What developers declare, and what control makes of it for the other services."""
