"""A client's request as the pipeline sees it: made ready for one target after another."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

import orjson

from surerun_model_gateway.calls import Call, Demand, Refused, Target
from surerun_model_gateway.formats import chat, demands, messages
from surerun_model_gateway.formats.fields import Json, Untranslatable, named
from surerun_model_gateway.formats.from_messages import from_messages
from surerun_model_gateway.formats.from_responses import from_responses
from surerun_model_gateway.formats.responses import ResponsesWriter
from surerun_model_gateway.formats.to_messages import to_messages
from surerun_model_gateway.formats.writer import Problem, Writer
from surerun_model_gateway.providers.abstract import Provider, Tokens
from surerun_model_gateway.providers.openai_wire import SHAPE_ERRORS, Decoder
from surerun_model_gateway.providers.remote import Relayed
from surerun_model_gateway.public.relay import Relay

_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_LARGEST_COUNT = {"n": 128} | dict.fromkeys(_LIMITS, 10_000_000)
_OTHER_MODELS = frozenset({"models", "fallbacks"})
_PASSED_ON = ("anthropic-beta", "anthropic-version")
"""The only headers of a client's that reach a provider, and only from `/messages` to Anthropic."""


@dataclass(frozen=True, slots=True)
class Format:
    native_to: tuple[str, ...]
    """The providers that speak it."""
    content: str
    """The field that no request is without."""
    to_chat: Callable[[Json], Json]
    writer: type[Writer]
    error_body: Callable[[Problem], Json]


CHAT = Format(("openai", "local"), "messages", dict, chat.ChatWriter, chat.error_body)
MESSAGES = Format(("anthropic",), "messages", from_messages, messages.MessagesWriter, messages.error_body)
RESPONSES = Format((), "input", from_responses, ResponsesWriter, chat.error_body)
EMBEDDINGS = Format(("openai",), "input", dict, chat.ChatWriter, chat.error_body)


class PublicCall(Call):
    relay: Relay

    def __init__(
        self,
        form: Format,
        body: bytes,
        headers: Mapping[str, str],
        providers: Mapping[str, Provider],
        send: Callable[[bytes], Awaitable[None]],
    ) -> None:
        """Raises `Refused` for a request that no Model could take."""
        self._form, self._body, self._headers, self._providers, self._send = form, body, headers, providers, send
        self._request = request = _checked(body, form)
        self.model: str = request["model"]
        self.streams = bool(request.get("stream"))
        self.finish_reason = ""
        self._limit = min((request[name] for name in _LIMITS if request.get(name)), default=None)
        self._prepared: dict[str, Json] = {}

    def demand(self, target: Target) -> Demand:
        provider = target.spec.provider
        if self._form is EMBEDDINGS:
            if provider not in EMBEDDINGS.native_to:
                raise Refused(
                    "unsupported", f"Model `{target.spec.name}` is `provider: {provider}`, which has no embeddings."
                )
            return Demand(len(self._body), 0)
        try:
            fields = self._translation(provider)
            if provider == "local":
                _refuse_links(fields)
            return demands.demand_of(fields, self._limit)
        except Untranslatable as error:
            raise Refused("unsupported", f"Model `{target.spec.name}` cannot be sent {error}.") from None
        except SHAPE_ERRORS as error:
            what = f"{named(error.args[0])} is missing or unknown" if isinstance(error, KeyError) else named(error)
            raise Refused("invalid_request", f"The request does not have this API's shape: {what}.") from None

    async def attempt(self, target: Target, output_limit: int | None) -> Tokens | None:
        spec, fields = target.spec, self._fields(target)
        self._served_by, self._native = spec.model, spec.provider in self._form.native_to
        if spec.provider == "local":  # it judges the parameters before a shared engine sees them
            asked = {name: value for name, value in fields.items() if _is_a_parameter(name, value)}
            spec = spec.model_copy(update={"parameters": asked})
        passed = _PASSED_ON if self._native and self._form is MESSAGES else ()
        headers = {name: self._headers[name] for name in passed if name in self._headers}
        prompt = Relayed(
            *(spec, target.binding, target.api_key, b"", b"", output_limit or 0),
            *(fields, not self._native, headers, self, self._form is EMBEDDINGS),
        )
        completion = await self._providers[spec.provider].complete(prompt, lambda _: None)
        self.finish_reason = completion.finish_reason
        self.answer_bytes = len(completion.message) * (fields.get("n") or 1)
        return completion.tokens

    def begin(self, decoder: Decoder) -> None:
        assert not self.begun, "an answer that has begun cannot start again"
        self.relay = Relay(
            self._request, self._served_by, decoder, self._form.writer, self._pass_on, native=self._native
        )

    def hear(self, chunk: bytes) -> Awaitable[None]:
        return self.relay.hear(chunk)

    def _pass_on(self, events: bytes) -> Awaitable[None]:
        self.begun = True
        return self._send(events)

    def _fields(self, target: Target) -> Json:
        """The request in the target's format, over the Model's `parameters`."""
        fields, parameters = self._translation(target.spec.provider), target.spec.parameters
        if not parameters:
            return fields
        unused = () if fields.get("tools") else ("tool_choice", "parallel_tool_calls")
        merged = {name: value for name, value in parameters.items() if name not in unused} | fields
        if isinstance(config := parameters.get("output_config"), dict):
            merged["output_config"] = config | (fields.get("output_config") or {})
        return merged

    def _translation(self, provider: str) -> Json:
        if provider not in self._prepared:
            self._prepared[provider] = self._translated(provider)
        return self._prepared[provider]

    def _translated(self, provider: str) -> Json:
        fields = {name: value for name, value in self._request.items() if name != "model" and name not in _LIMITS}
        if (
            self._form is CHAT
            and (options := fields.pop("stream_options", None))
            and options.keys() - {"include_usage"}
        ):
            fields["stream_options"] = options
        if provider in self._form.native_to:
            return fields
        fields = self._form.to_chat(fields)
        if provider == "anthropic":
            return to_messages(fields)
        return fields | {"messages": chat.with_textual_results(fields["messages"])}


def _checked(body: bytes, form: Format) -> Json:
    """Checks what the gateway itself relies on. The provider judges the rest."""
    try:
        request = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise Refused("invalid_request", f"The request's body is not valid JSON: {error}.") from None
    if not isinstance(request, dict) or not isinstance(request.get("model"), str):
        raise Refused("invalid_request", "The request must be a JSON object whose `model` names a Model.")
    if not isinstance(request.get(form.content), list if form.content == "messages" else str | list):
        raise Refused("invalid_request", f"`{form.content}` is missing, or is not a list.")
    for name in request.keys() & _LARGEST_COUNT:
        if (count := request[name]) is not None and not (type(count) is int and 0 < count <= _LARGEST_COUNT[name]):
            raise Refused("invalid_request", f"`{name}` must be a whole number from 1 to {_LARGEST_COUNT[name]:,}.")
    if not isinstance(request.get("stream"), bool | None) or not isinstance(request.get("stream_options"), dict | None):
        raise Refused("invalid_request", "`stream` must be true or false, and `stream_options` an object.")
    if form is EMBEDDINGS and request.get("stream"):
        raise Refused("invalid_request", "Embeddings do not stream. Leave `stream` out.")
    for name in request.keys() & _OTHER_MODELS:
        raise Refused("unsupported", f"`{name}` would choose a model past the gateway. Set fallbacks on the Model.")
    return request


def _is_a_parameter(name: str, value: object) -> bool:
    return name not in ("messages", "tools", "stream", "user") and value is not None and (name, value) != ("n", 1)


def _refuse_links(fields: Json) -> None:
    """An engine would fetch them from inside the operator's network."""
    for part in demands.parts_in(fields["messages"]):
        if part["type"] != "text" and not (part["type"] == "image_url" and demands.inline_image(part)):
            raise Untranslatable("content other than text and inline images")
