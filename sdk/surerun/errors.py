"""What a call can raise. A run that fails is not an error: its `status` and `error` say so."""


class SurerunError(Exception):
    """The base of every error. Its text is the server's message, which names the cause and the remedy."""


class Invalid(SurerunError):
    """The request is wrong as it stands, such as a definition with an unknown key."""


class TooLarge(Invalid):
    """The request is past a size limit."""


class NotFound(SurerunError):
    """There is no such object, or the key may not see it."""


class Conflict(SurerunError):
    """The name is taken, or the idempotency key was used for another request."""


class Unauthenticated(SurerunError):
    """The key is missing, unknown or revoked."""


class Denied(SurerunError):
    """The key lacks the scope."""


class Unavailable(SurerunError):
    """The stack is down or busy. This does not promise that the request had no effect."""


class Timeout(SurerunError, TimeoutError):
    """The caller's time ran out. A run that was being waited for goes on."""


BY_STATUS: dict[str, type[SurerunError]] = {
    "INVALID_ARGUMENT": Invalid,
    "OUT_OF_RANGE": Invalid,
    "FAILED_PRECONDITION": Conflict,
    "RESOURCE_EXHAUSTED": TooLarge,
    "NOT_FOUND": NotFound,
    "ALREADY_EXISTS": Conflict,
    "ABORTED": Conflict,
    "UNAUTHENTICATED": Unauthenticated,
    "PERMISSION_DENIED": Denied,
    "UNAVAILABLE": Unavailable,
    "DEADLINE_EXCEEDED": Timeout,
}
"""By the name of a gRPC status code."""
