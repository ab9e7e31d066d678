"""Starts or joins Ray, and deploys models on Ray Serve. Everything here blocks."""

import hashlib
import logging
import socket
import urllib.request
from pathlib import Path
from typing import Any

import psutil
import ray
from ray import serve
from ray._private.accelerators import get_all_accelerator_resource_names

from surerun_kernel.errors import Unavailable
from surerun_model_gateway.providers.local.engine import free_port
from surerun_model_gateway.providers.local.recipes import Recipe
from surerun_model_gateway.providers.local.serving.replica import Replica, digest
from surerun_model_gateway.providers.local.settings import LocalSettings

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 600
_SCALE_UP_SECONDS = 2
_QUIET = {"log_level": "WARNING", "enable_access_log": False}
_FRUGAL = {
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "task_events_report_interval_ms": 0,
}


class Cluster:
    def __init__(self, name: str, proxy: str, *, own: bool) -> None:
        self._name = name
        self._proxy = proxy.rstrip("/")
        self._own = own
        self._vital = [child for child in psutil.Process().children() if child.name() in ("gcs_server", "raylet")]
        self._models: set[str] = set()
        self._told: set[str] = set()

    def deploy(self, recipe: Recipe, settings: LocalSettings, key: str) -> None:
        """Leaves the model alone if it is deployed in this very way, since deploying replaces every replica."""
        options, app = self._options(recipe, settings), self._app(recipe.model)
        name = f"replica-{_short(repr((recipe, options, key)))}"
        present = serve.status().applications.get(app)
        if not present or name not in present.deployments or present.status == "DEPLOY_FAILED":
            if self._own and not present and ray.available_resources().get("GPU", 0) < recipe.gpus:
                raise Unavailable("Other models hold Ray's GPUs. Ask the operator to raise SURERUN_RAY_GPUS.")
            replicas = serve.deployment(name=name, **options)(Replica).bind(recipe, digest(key))
            target = serve.RunTarget(replicas, app, f"/{app}", _QUIET)
            serve.run_many([target], wait_for_applications_running=False)
        self._models.add(recipe.model)

    def address_of(self, model: str) -> str | None:
        """None while the model is starting. Raises `Unavailable` if it cannot."""
        app = self._app(model)
        status = serve.status().applications[app]
        causes = "".join(deployment.message for deployment in status.deployments.values()) or status.message
        if status.status == "DEPLOY_FAILED":
            self._models.discard(model)
            _, foreseen, problem = causes.rpartition(f"{Unavailable.__name__}: ")
            raise Unavailable(problem.strip()) if foreseen else RuntimeError(causes)
        if causes and causes not in self._told:  # such as that no node has room for a replica
            self._told.add(causes)
            log.info("Ray Serve says of %s: %s", model, causes)
        if status.status == "DEPLOYING" or not self._routes(app):
            return None
        return f"{self._proxy}/{app}/v1"

    def census(self) -> dict[str, str]:
        """By model, such as `1 running, 1 stopping`."""
        apps, census = serve.status().applications, {}
        for model in self._models:
            if not (app := apps.get(self._app(model))):
                raise Unavailable(f"{model} is no longer deployed")
            states = [state for each in app.deployments.values() for state in sorted(each.replica_states.items())]
            census[model] = ", ".join(f"{count} {state.lower()}" for state, count in states) or "none"
        return census

    def check(self) -> None:
        """Does not block, whereas Ray's own calls wait for a lost cluster."""
        for process in self._vital:
            if process.status() == psutil.STATUS_ZOMBIE:
                raise Unavailable(f"its {process.name()} has ended")

    def _app(self, model: str) -> str:
        return f"{self._name}-{_short(model)}"

    def _routes(self, app: str) -> bool:
        """The proxy hears of an application a little after the controller does."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"{self._proxy}/-/routes", timeout=30) as routes:
                return app.encode() in routes.read()
        except OSError as error:
            if self._own:
                return False
            raise Unavailable(f"Ray Serve's proxy does not answer ({error}). Check SURERUN_RAY_SERVE_URL.") from None

    def _options(self, recipe: Recipe, settings: LocalSettings) -> dict[str, Any]:
        cpus = 0 if self._own else recipe.cpus or int(not recipe.gpus)  # on the gateway's machine, they share the cores
        return {
            "ray_actor_options": {"num_gpus": recipe.gpus, "num_cpus": cpus},
            "max_ongoing_requests": recipe.slots,
            "max_queued_requests": settings.local_queue,
            "backpressure_config": {"status_code": 429, "retry_after_s": 1},
            "autoscaling_config": {
                "min_replicas": settings.local_min_replicas,
                "initial_replicas": max(settings.local_min_replicas, 1),
                "max_replicas": settings.local_max_replicas,
                "target_ongoing_requests": recipe.slots + 1.5,  # more than one call has to wait
                "metrics_interval_s": 1,
                "look_back_period_s": 3,
                "upscale_delay_s": _SCALE_UP_SECONDS,
                "downscale_delay_s": settings.local_scale_down_seconds,
            },
            "graceful_shutdown_timeout_s": _DRAIN_SECONDS,
            "health_check_period_s": 1,
            "max_constructor_retry_count": 2,
        }


def join(folder: Path, settings: LocalSettings) -> Cluster:
    """`folder` is this process's HOME. Without the file that is written there, Ray asks clouds' metadata servers."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    if settings.ray_address:
        try:
            ray.init(settings.ray_address, _node_ip_address=_facing(settings.ray_address), **quiet)
        except Exception as error:  # Ray's errors have no common base
            remedy = "Check SURERUN_RAY_ADDRESS and SURERUN_RAY_TOKEN, and that this machine is one of its nodes."
            raise Unavailable(f"Cannot join Ray at {settings.ray_address}: {str(error)[:300]}\n{remedy}") from None
        return Cluster(folder.name, settings.ray_serve_url, own=False)
    ray.init(
        "local",
        num_cpus=0,
        num_gpus=settings.ray_gpus or settings.local_gpus,
        # Looking for an accelerator can also reach a metadata server.
        resources=dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0),
        object_store_memory=128 << 20,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        _temp_dir=str(folder / "ray"),
        _system_config=_FRUGAL,
        **quiet,
    )
    port = free_port()
    serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config=_QUIET)
    return Cluster(folder.name, f"http://127.0.0.1:{port}", own=True)


def _facing(address: str) -> str:
    """This machine's address as the cluster sees it. It also fails fast, where Ray would try for minutes."""
    host, _, port = address.rpartition(":")
    with socket.create_connection((host, int(port)), timeout=10) as probe:
        return str(probe.getsockname()[0])


def _short(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
