"""Running stacks whose processes can be killed and paused."""
