"""Settings that every service has. Each is read from the environment variable `SURERUN_<NAME>`."""

from typing import Annotated, Literal

from pydantic import Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

Secret = Annotated[SecretStr, Field(min_length=32)]


class ServiceSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="SURERUN_", frozen=True)

    database_url: SecretStr = Field(description="PostgreSQL, as the service's own role")
    listen: str = Field(description="the gRPC address, as host:port")
    service_token: Secret = Field(description="what services show each other; the same for all")
    hash_key: Secret = Field(description="keys the hashes of event bodies; the same for all, and never changed")
    blob_url: str = Field(description="a folder, or an s3:// URL, for large event bodies")
    kafka: str = Field("", description="bootstrap servers; empty selects the embedded bus")
    kafka_options: dict[str, str] = Field({}, description="further librdkafka settings, as a JSON object")
    source_epoch: int = Field(1, description="raised when the database is restored")
    drain_seconds: float = Field(5, ge=0, description="how long calls in flight get to end after SIGTERM")
    log_level: Literal["debug", "info", "warning", "error"] = Field("info", description="debug, info, warning or error")
