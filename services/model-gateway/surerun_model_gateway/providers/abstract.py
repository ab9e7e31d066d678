"""What the gateway needs of a provider."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from surerun_kernel.definitions.models import Model, ModelSpec
from surerun_kernel.definitions.tools import ToolSpec


def encode_tools(tools: Sequence[ToolSpec]) -> list[dict[str, object]]:
    return [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.offered}}
        for t in tools
    ]


@dataclass(slots=True)
class Prompt:
    spec: ModelSpec
    """The model id and parameters that the release pins."""
    binding: Model
    """Today's address and timeout."""
    api_key: str | None
    messages: bytes
    """A JSON array of chat messages."""
    tools: bytes
    """The JSON of `encode_tools`, or empty when no tools are offered."""
    max_output_tokens: int


class Tokens(NamedTuple):
    """Everything that is billed. `input` is all that the model read, and `output` all that it wrote, with reasoning.

    The other counts are parts of `input` that have their own price, and no token is in two of them. OpenAI counts
    `input` this way; Anthropic leaves the parts out of `input_tokens`, so they must be added to it.
    """

    input: int
    output: int
    cached: int = 0
    """Read from the provider's cache."""
    cache_write: int = 0
    cache_write_1h: int = 0


@dataclass(slots=True)
class Completion:
    message: bytes
    """The assistant's chat message as JSON: `role`, `content` (text or null), and `tool_calls` if there are any.

    Each call has `id`, `type` and `function: {name, arguments}`, all strings. They are as the model sent them, so an
    id may be empty or repeated, and the arguments need not be valid JSON.
    """
    finish_reason: str
    """`stop`, `length` or `refusal`."""
    tokens: Tokens | None
    """None when the provider reported no usage."""


class ProviderError(Exception):
    """The message names the cause and the remedy, and never holds the API key."""

    def __init__(
        self,
        code: str,
        message: str,
        *,
        retryable: bool = False,
        retry_after: float = 0,
        maybe_billed: bool = False,
        partial: bytes = b"",
        tokens: Tokens | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.retryable = retryable
        self.retry_after = retry_after
        self.maybe_billed = maybe_billed
        """The provider may have done the work: the request was sent, and no refusal came back."""
        self.partial = partial
        """What had arrived of the message, in the form of `Completion.message`."""
        self.tokens = tokens
        """The final usage, if it arrived. A count from the middle of a stream is not final."""


class Provider(Protocol):
    async def complete(self, prompt: Prompt, on_text: Callable[[str], None]) -> Completion:
        """Makes one attempt, and fails only with `ProviderError`.

        `on_text` gets the answer's text as it arrives, from the start and without gaps. It may miss the end, which
        is in the completion anyway.
        """
