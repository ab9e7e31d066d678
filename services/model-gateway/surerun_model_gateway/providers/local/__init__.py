"""`provider: local`: a model from Hugging Face, served by one engine process or by replicas under Ray Serve."""

from surerun_model_gateway.providers.local.provider import Local
from surerun_model_gateway.providers.local.servers import Servers
from surerun_model_gateway.providers.local.settings import LocalSettings
from surerun_model_gateway.providers.local.supplies import prepare

__all__ = ["Local", "LocalSettings", "Servers", "prepare"]
