"""Where a tool is carried out. All of this is a binding, outside the release."""

from surerun_kernel.definitions.declared import SecretUse
from surerun_kernel.definitions.values import Seconds, Strict, Url


class HttpEndpoint(Strict):
    url: Url
    timeout: Seconds = 30


class Endpoints(Strict):
    """The part of a Tool that says how it is reached."""

    http: HttpEndpoint

    @property
    def has_lookup(self) -> bool:
        return False

    def endpoint_secrets(self) -> list[SecretUse]:
        return []
