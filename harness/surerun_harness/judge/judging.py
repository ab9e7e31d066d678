"""Asks the judge's model, and believes nothing of its reply that is not in the form that was asked for."""

import asyncio
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal, TypeVar

import orjson
from pydantic import BaseModel, Field, ValidationError

from surerun_harness.judge.cases import Case
from surerun_harness.judge.rubric import Rubric
from surerun_harness.record import canonical, digest
from surerun_harness.redaction import redact
from surerun_kernel.definitions.models import Model
from surerun_model_gateway.providers.abstract import Prompt, Provider, ProviderError

_ATTEMPTS = 4
_LONGEST_PAUSE_SECONDS = 30
_OUTPUT_TOKENS = 1024
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)

Preference = Literal["first", "second", "tie", "unevaluable"]
_Reply = TypeVar("_Reply", bound=BaseModel)


class _Assessment(BaseModel):
    reason: str = ""
    scores: dict[str, Annotated[int, Field(ge=1, le=5, strict=True)] | None]
    verdict: Literal["accept", "reject"]


class _Comparison(BaseModel):
    better: Literal["first", "second", "tie"]


@dataclass(frozen=True, slots=True)
class Judgement:
    id: str
    verdict: Literal["accept", "reject", "unevaluable"]
    scores: Mapping[str, int | None] = field(default_factory=dict)
    reason: str = ""
    """The model's own words: escape them where shown."""


class Judge:
    """Every question is a new call. Raises `ProviderError` if the model cannot be reached."""

    def __init__(self, model: Model, provider: Provider, rubric: Rubric | None = None, concurrency: int = 4) -> None:
        self.model, self.rubric = model, rubric or Rubric()
        self._provider, self._places = provider, asyncio.Semaphore(concurrency)

    @cached_property
    def version(self) -> str:
        """Of the model, its parameters, and all that it is told. An address or a price is no part of it."""
        model = self.model.model_dump(mode="json", include={"provider", "model", "parameters", "max_output_tokens"})
        return digest(canonical([model, self.rubric.for_assessing, self.rubric.for_comparing]))[:16]

    async def assess(self, case: Case) -> Judgement:
        reply = await self._ask(self.rubric.for_assessing, case, {"answer": case.answer}, _Assessment)
        if reply is None or reply.scores.keys() != self.rubric.criteria.keys():
            return Judgement(case.id, "unevaluable")
        return Judgement(case.id, reply.verdict, reply.scores, reply.reason)

    async def prefer(self, case: Case, first: str, second: str) -> Preference:
        """Between two answers to the case's input. Ask in both orders."""
        reply = await self._ask(self.rubric.for_comparing, case, {"first": first, "second": second}, _Comparison)
        return reply.better if reply else "unevaluable"

    async def _ask(self, instructions: str, case: Case, answers: dict[str, str], shape: type[_Reply]) -> _Reply | None:
        """As a JSON string, no answer can end its own delimiters."""
        material = redact({"input": case.input, "evidence": case.evidence, "reference": case.reference, **answers})
        turns = [{"role": "system", "content": instructions}, {"role": "user", "content": canonical(material).decode()}]
        model, limit = self.model, self.model.max_output_tokens or _OUTPUT_TOKENS
        key = os.environ.get(model.api_key_env) if model.api_key_env else None
        async with self._places:
            text = (await self._complete(Prompt(model, model, key, orjson.dumps(turns), b"", limit))).strip()
        try:
            return shape.model_validate_json(fenced[1] if (fenced := _FENCED.fullmatch(text)) else text)
        except ValidationError:
            return None

    async def _complete(self, prompt: Prompt, attempt: int = 1) -> str:
        try:
            completion = await self._provider.complete(prompt, lambda _: None)
        except ProviderError as error:
            if error.code == "context_too_long":
                return ""
            if not error.retryable or attempt == _ATTEMPTS:
                raise
            await asyncio.sleep(min(max(error.retry_after, 2**attempt / 8), _LONGEST_PAUSE_SECONDS))
            return await self._complete(prompt, attempt + 1)
        return orjson.loads(completion.message).get("content") or ""
