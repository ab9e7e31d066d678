"""Gives each local model an OpenAI-compatible address, starting whatever serves it at the first call."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from importlib.util import find_spec

from surerun_kernel.errors import Unavailable
from surerun_model_gateway.providers.local.engine import Address, Server, engine
from surerun_model_gateway.providers.local.recipes import Recipe
from surerun_model_gateway.providers.local.serving.lease import Installation, replicas
from surerun_model_gateway.providers.local.settings import RAY_MISSING, LocalSettings

log = logging.getLogger(__name__)


class Servers:
    def __init__(self, settings: LocalSettings, *, secret: str, kafka: bool = False) -> None:
        """Gateways with the same `secret` share their replicas."""
        self._settings = settings
        self._start: Callable[[Recipe], AbstractAsyncContextManager[Server]] = engine
        self._lives: dict[str, tuple[asyncio.Task[None], asyncio.Future[Address | str]]] = {}
        if settings.local_serving == "ray" or (settings.local_serving == "auto" and kafka):
            if find_spec("ray"):
                self._start = partial(replicas, Installation(secret), settings)
            else:
                log.warning("each local model gets one engine process instead of replicas, because %s", RAY_MISSING)

    async def address(self, model: str) -> Address:
        """Raises `Invalid` or `Unavailable`. A caller that gives up does not stop the start."""
        if model not in self._lives:
            ready = asyncio.get_running_loop().create_future()
            self._lives[model] = asyncio.create_task(self._live(Recipe.of(model, self._settings), ready)), ready
        outcome = await asyncio.shield(self._lives[model][1])
        if isinstance(outcome, str):
            raise Unavailable(outcome)
        return outcome

    async def close(self) -> None:
        """Returns once the engines have ended, and Ray too unless another gateway uses it."""
        lives = [life for life, _ in self._lives.values()]
        for life in lives:
            life.cancel()
        await asyncio.gather(*lives, return_exceptions=True)

    async def _live(self, recipe: Recipe, ready: asyncio.Future[Address | str]) -> None:
        problem = "The model gateway stopped while the model was starting. Try again."
        try:
            async with self._start(recipe) as server:
                ready.set_result(server.address)
                cause = await server.ended
            log.warning("the next call of %s restarts it, since %s", recipe.model, cause)
        except Unavailable as error:
            problem = str(error)
        except OSError as error:
            problem = f"The model did not start ({error!r}). Check the machine's free memory and load."
        finally:
            del self._lives[recipe.model]
            if not ready.done():
                ready.set_result(problem)
