"""The endpoints that OpenAI's and Anthropic's clients call."""
