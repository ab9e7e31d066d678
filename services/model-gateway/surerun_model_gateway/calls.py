"""What a wire format gives the pipeline, and what it gets back. Nothing here knows any format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from surerun_kernel.definitions.models import Model, ModelSpec
from surerun_model_gateway.providers.abstract import Tokens

_HTTP_STATUS = {
    "invalid_request": 400,
    "unsupported": 400,
    "unauthenticated": 401,
    "budget_exceeded": 402,
    "denied": 403,
    "model_unpriced": 403,
    "cost_unbounded": 403,
    "model_not_found": 404,
    "rate_limited": 429,
    "budget_busy": 429,
    "deadline_exceeded": 504,
}


class Refused(Exception):
    """The gateway's own no. The message names the cause and the remedy."""

    def __init__(self, code: str, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after
        """Seconds. Above 0 exactly when the same request may succeed later."""

    @property
    def http_status(self) -> int:
        return _HTTP_STATUS.get(self.code, 503)


@dataclass(slots=True)
class Target:
    """One Model that may answer: the one asked for, one that it spreads over, or a fallback."""

    spec: ModelSpec
    """The model id and parameters: for a run, as its release pins them."""
    binding: Model
    """Today's address, timeout and price."""
    api_key: str | None = None
    """Set by the time of `Call.attempt`."""


class Demand(NamedTuple):
    """The facts about a request from which its worst case follows."""

    prompt_bytes: int
    """The size of everything that the model reads as text. The length of the request's body will do."""
    output_limit: int | None = None
    """The caller's own limit for each answer, reasoning included. 0 when nothing is generated, as for embeddings."""
    choices: int = 1
    """How many answers are generated, such as OpenAI's `n`."""
    images: int = 0
    """Inline or by address. Leave their data out of `prompt_bytes` where that is easy."""
    opaque: str = ""
    """Names input whose size in bytes does not bound its tokens, such as `a file` or `previous_response_id`.

    It is taken to fill the model's context window.
    """
    writes_cache: bool = False
    """The request has `cache_control` somewhere."""
    unbounded: str = ""
    """Names what is billed apart from tokens, such as `the tool web_search`. It is refused under a budget."""


class Call(ABC):
    """One request, which the pipeline tries on one target after another."""

    begun = False
    """Set this before the first byte of an answer goes to the client. From then on there is no fallback."""
    answer_bytes = 0
    """Set this when an answer has no usage, so that its cost can be estimated."""

    @abstractmethod
    def demand(self, target: Target) -> Demand:
        """Raises `Refused` when this target cannot take the request; the next one is then tried."""

    @abstractmethod
    async def attempt(self, target: Target, output_limit: int | None) -> Tokens | None:
        """Asks the provider once, and returns its usage (None if it reported none) or raises `ProviderError`.

        `output_limit` is what has been reserved for, and must reach the provider in place of any other limit. It is
        None only when nothing bounds the call, and the request then goes as it is.

        When the client leaves, read on to the end, so that the charge is exact. Cancellation, which is also how a
        deadline arrives, and any other exception leave the worst case as a pending charge.
        """


class Receipt(NamedTuple):
    """The attempt that answered."""

    target: Target
    tokens: Tokens
    cost: Decimal
    estimated: bool
