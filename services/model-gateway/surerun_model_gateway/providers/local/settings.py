"""How the operator wants local models served. Tenants choose none of this."""

import shlex
from importlib.util import find_spec
from typing import Literal

from pydantic import Field, SecretStr, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

RAY_MISSING = "Ray is not installed. Install it with `pip install 'surerun[ray]'`"


class LocalSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SURERUN_", frozen=True)

    ray_address: str = Field("", pattern=r"^([\w.-]+:\d{1,5})?$", description="an existing Ray cluster, as host:port")
    ray_token: SecretStr = Field(SecretStr(""), description="that cluster's authentication token")
    ray_serve_url: str = Field("http://127.0.0.1:8000", pattern=r"^https?://\S+$", description="its Serve HTTP proxy")
    local_serving: Literal["auto", "engine", "ray"] = Field(
        "auto", description="what runs local models: engine, ray, or auto for Ray in the Kafka profile"
    )
    local_min_replicas: int = Field(1, ge=0, description="the fewest replicas of a model that has been called")
    local_max_replicas: int = Field(2, ge=1, description="the most replicas of a model")
    local_queue: int = Field(32, ge=1, description="how many calls of a model may wait for a replica")
    local_scale_down_seconds: float = Field(300, ge=0, description="how long a replica is spare before it is drained")
    local_cpus: int | None = Field(None, ge=1, description="the cores of each engine")
    local_gpus: int = Field(0, ge=0, description="the GPUs of each engine; with any, the engine is vLLM")
    ray_gpus: int | None = Field(None, ge=0, description="the GPUs that a Ray started here may hand out")
    local_vllm: str = Field("vllm", min_length=1, description="vLLM's executable")
    local_vllm_arguments: str = Field("", description="further arguments of `vllm serve`")

    @field_validator("local_serving")
    @classmethod
    def _can_serve(cls, serving: str, given: ValidationInfo) -> str:
        if serving == "auto" and given.data.get("ray_address"):
            serving = "ray"
        if serving == "ray" and not find_spec("ray"):
            raise ValueError(RAY_MISSING)
        return serving

    @field_validator("local_max_replicas")
    @classmethod
    def _holds_the_fewest(cls, most: int, given: ValidationInfo) -> int:
        if most < given.data.get("local_min_replicas", 0):
            raise ValueError("it is less than SURERUN_LOCAL_MIN_REPLICAS; raise it")
        return most

    @field_validator("ray_gpus")
    @classmethod
    def _fits_a_replica(cls, gpus: int | None, given: ValidationInfo) -> int | None:
        if gpus is not None and gpus < given.data.get("local_gpus", 0):
            raise ValueError("it is less than SURERUN_LOCAL_GPUS, so no replica would fit; raise it")
        return gpus

    @field_validator("local_vllm_arguments")
    @classmethod
    def _splits(cls, arguments: str) -> str:
        shlex.split(arguments)
        return arguments
