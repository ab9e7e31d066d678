"""The errors that cross a process boundary. Each message names the cause and, where there is one, the remedy."""

from typing import ClassVar


class SurerunError(Exception):
    """An error that is the caller's to see. Anything else is a defect, and reaches the caller as INTERNAL."""

    code: ClassVar[str] = "INTERNAL"
    """The name of a gRPC status code."""
    http_status: ClassVar[int] = 500


class Invalid(SurerunError):
    code, http_status = "INVALID_ARGUMENT", 400


class Unauthenticated(SurerunError):
    code, http_status = "UNAUTHENTICATED", 401


class Denied(SurerunError):
    code, http_status = "PERMISSION_DENIED", 403


class NotFound(SurerunError):
    code, http_status = "NOT_FOUND", 404


class Conflict(SurerunError):
    code, http_status = "ALREADY_EXISTS", 409


class Fenced(SurerunError):
    """The run has a newer owner. The caller must let go of it."""

    code, http_status = "ABORTED", 409


class TooLarge(SurerunError):
    code, http_status = "RESOURCE_EXHAUSTED", 413


class Unavailable(SurerunError):
    """Try again. This does not promise that the request had no effect."""

    code, http_status = "UNAVAILABLE", 503


def from_code(code: str, message: str) -> SurerunError:
    return next((kind for kind in SurerunError.__subclasses__() if kind.code == code), SurerunError)(message)
