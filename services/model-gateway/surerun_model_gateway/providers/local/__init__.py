"""`provider: local`: a small model from Hugging Face, served on this machine by llama.cpp."""

from surerun_model_gateway.providers.local.provider import Local
from surerun_model_gateway.providers.local.supplies import prepare

__all__ = ["Local", "prepare"]
