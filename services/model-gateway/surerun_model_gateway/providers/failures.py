"""Says what went wrong with a model call, whether to try again, and what its owner can do."""

import re
from typing import Any

import aiohttp

from surerun_kernel.gateway.egress import is_forbidden
from surerun_kernel.gateway.scrubbing import Scrubber
from surerun_model_gateway.providers.abstract import Prompt, ProviderError
from surerun_model_gateway.providers.openai_wire import Cut, Malformed, Reported, TooLarge
from surerun_model_gateway.providers.sse import parse_json

_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|maximum (context|prompt)|(prompt|input) is too long|input token count", re.I
)
_NO_CREDIT = re.compile(r"insufficient_quota|credit balance", re.I)
_BAD_KEY = re.compile(r"(invalid|incorrect|valid)[ _]api[ _]key|api key not valid", re.I)
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
}
_LONGEST_QUOTE = 400


def failure(prompt: Prompt, code: str, cause: str, remedy: str, **facts: Any) -> ProviderError:
    return ProviderError(code, f"Model `{prompt.spec.name}`: {cause}. {remedy}.", **facts)


def from_response(prompt: Prompt, status: int, body: bytes, retry_after: float) -> ProviderError:
    if 300 <= status < 400:
        cause = f"the provider answered with a redirect ({status}), which is never followed"
        return failure(prompt, "provider_rejected", cause, "Set `base_url` to the final address")
    try:
        error = parse_json(body)
    except (ValueError, RecursionError):
        error = body.decode(errors="replace")
    if isinstance(error, list) and error:
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error") or error
    result = _classify(prompt, f"answered {status}", status, error)
    result.retry_after = retry_after
    # A proxy that gave up waiting does not know what the model behind it did.
    result.maybe_billed |= status in (504, 524)
    return result


def from_exception(prompt: Prompt, error: Exception) -> ProviderError:
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return _unreachable(prompt, error)
    match error:
        case Reported(error=reported):
            result = _classify(prompt, "reported an error while answering", _status_within(reported), reported)
        case TimeoutError():
            cause = f"the provider was silent for {prompt.binding.timeout:g} s"
            result = failure(prompt, "provider_timeout", cause, "If it is slow, raise `timeout`", retryable=True)
        case TooLarge():
            remedy = "Lower the limit on output tokens, and check that the provider honours it"
            result = failure(prompt, "response_too_large", "the answer is larger than the gateway takes", remedy)
        case Malformed() | aiohttp.ClientResponseError():
            remedy = "Check that `base_url` is an API of the kind that `provider` names; it usually ends in /v1"
            result = failure(prompt, "provider_error", "the answer is in another format", remedy, retryable=True)
        case _:
            cause = "the stream had no end marker" if isinstance(error, Cut) else "the connection was lost"
            remedy = "If this persists, check the provider and any proxy in between"
            result = failure(prompt, "stream_cut", f"{cause}, so the answer is incomplete", remedy, retryable=True)
    result.maybe_billed = True
    return result


def _unreachable(prompt: Prompt, error: aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError) -> ProviderError:
    remedy = "Check `base_url`, and that the server is running"
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return failure(prompt, "provider_unreachable", "connecting to the provider timed out", remedy, retryable=True)
    if is_forbidden(error):
        return failure(prompt, "address_forbidden", str(error.os_error), "Otherwise, change `base_url`")
    cause = f"cannot connect to {error.host}:{error.port} ({error.os_error.strerror or error.os_error})"
    if isinstance(error, aiohttp.ClientSSLError):
        return failure(prompt, "provider_unreachable", cause, "Check the scheme of `base_url` and the certificate")
    return failure(prompt, "provider_unreachable", cause, remedy, retryable=True)


def _status_within(error: object) -> int:
    if not isinstance(error, dict):
        return 500
    for value in (error.get("status_code"), error.get("code")):
        if re.fullmatch("[45][0-9][0-9]", str(value)):
            return int(str(value))
    return _STATUS_OF_TYPE.get(str(error.get("type")), 500)


def _classify(prompt: Prompt, what: str, status: int, error: Any) -> ProviderError:
    kind = f"{error.get('code')} {error.get('type')}" if isinstance(error, dict) else ""
    said = _quote(error, prompt.api_key)
    cause, clues = f"the provider {what}" + (f": {said}" if said else ""), f"{kind} {said}"
    if status == 402 or (status < 500 and _NO_CREDIT.search(clues)):
        return failure(prompt, "provider_quota", cause, "Add credit to the provider's account")
    if status in (401, 403) or (status == 400 and _BAD_KEY.search(clues)):
        remedy = "Put a valid key in the variable that `api_key_env` names, and apply the model again"
        return failure(prompt, "provider_auth", cause, remedy)
    if status == 429:
        remedy = "Run fewer calls at once, or have the provider raise the limit"
        return failure(prompt, "provider_rate_limited", cause, remedy, retryable=True)
    if status == 413 or _TOO_LONG.search(clues):
        remedy = "Shorten the input or the tools' results, or use a model with a longer context"
        return failure(prompt, "context_too_long", cause, remedy)
    if "tool_use_failed" in kind:
        # Groq refuses the model's own bad tool call; another sample may be good.
        remedy = "If this persists, make the tool's description and parameters clearer"
        return failure(prompt, "provider_error", cause, remedy, retryable=True, maybe_billed=True)
    if status >= 500 or status in (408, 409, 425):
        return failure(prompt, "provider_error", cause, "If this persists, check the provider's status", retryable=True)
    remedy = "Check `model` and `base_url`" if status in (404, 405) else "Check the request, `parameters` and the tools"
    return failure(prompt, "provider_rejected", cause, remedy)


def _quote(error: Any, api_key: str | None) -> str:
    """The provider's own words, as one short printable line without the key."""
    said = error
    if isinstance(error, dict):
        said = error.get("message") or error.get("detail") or error
        if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):
            said = f"{said}: {metadata['raw']}"  # OpenRouter's own message says nothing
    text = str(said or "")
    if api_key := (api_key or "").strip():
        scrubber = Scrubber([api_key])
        read = 4 * _LONGEST_QUOTE + scrubber.margin
        text = scrubber.clean(text[:read], whole=len(text) <= read)
        # A masked key still shows its ends, and a shortened one its start.
        text = re.sub(rf"{re.escape(api_key[:8])}[\w*.-]*", "[credential]", text)
    text = " ".join("".join(c if c.isprintable() else " " for c in text[: 4 * _LONGEST_QUOTE]).split())
    return text[:_LONGEST_QUOTE].rstrip(".")
