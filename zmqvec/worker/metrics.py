"""The worker's report as Prometheus metrics. They need no key, so they name no client."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from zmqvec.worker.peer_user import is_own_user

Report = Callable[[], dict[str, Any]]

_REQUEST_SECONDS = 30

# Each is the metric's name, the report's key, and the help text.
_GAUGES = (
    ("envs", "num_envs", "Envs in open batches."),
    ("max_envs", "max_envs", "The limit on envs."),
    ("runners", "runners", "Runner processes, warm ones included."),
    ("warm_runners", "warm_runners", "Runners that keep envs for the next client."),
    ("max_runners", "max_runners", "The limit on runners."),
    ("cores", "cores", "Cores that the worker offers."),
    ("memory_bytes", "memory_bytes", "Resident memory of the worker and its runners."),
    ("uptime_seconds", "uptime_seconds", "Time since the worker started."),
    ("draining", "draining", "1 while the worker shuts down."),
)
_COUNTERS = (
    ("batches_opened", "batches_opened", "Batches that were built."),
    ("restarts", "restarts", "Batches that a client opened in place of a failed one."),
    ("runner_crashes", "runner_crashes", "Runners that ended unasked."),
    ("runner_kills", "runner_kills", "Runners that a client had killed, as after a missed deadline."),
)
_COUNTERS_BY_ENV = (
    ("steps", "steps", "Steps of single envs, on every path."),
    ("batch_steps", "batch_steps", "Steps of whole batches."),
    ("env_seconds", "env_seconds", "Time spent in the envs."),
    ("episodes", "episodes", "Episodes that ended."),
    ("failed_opens", "failed_opens", "Batches that could not be built."),
    ("env_errors", "env_errors", "Resets and steps in which an env raised."),
)


class _Collector:
    def __init__(self, report: Report) -> None:
        self._report = report

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        report = self._report()
        for name, key, text in _GAUGES:
            yield GaugeMetricFamily(f"zmqvec_{name}", text, float(report[key]))
        yield GaugeMetricFamily("zmqvec_clients", "Clients with a batch.", len(report["clients"]))
        yield GaugeMetricFamily("zmqvec_waiting_clients", "Clients in line for room.", len(report["waiting"]))
        for name, key, text in _COUNTERS:
            yield CounterMetricFamily(f"zmqvec_{name}", text, report[key])
        for name, key, text in _COUNTERS_BY_ENV:
            counter = CounterMetricFamily(f"zmqvec_{name}", text, labels=["env"])
            for env in report["envs"]:
                counter.add_metric([env["name"]], env[key])
            yield counter
        # No counter, since Prometheus would take a negative return for a restart.
        returns = GaugeMetricFamily("zmqvec_return_sum", "The sum of the episodes' returns.", labels=["env"])
        for env in report["envs"]:
            returns.add_metric([env["name"]], env["return_sum"])
        yield returns
        batches = GaugeMetricFamily("zmqvec_batches", "Open batches.", labels=["env", "path", "state"])
        kinds = Counter((row["env"], row["path"], row["state"]) for row in report["batches"])
        for labels, count in kinds.items():
            batches.add_metric(labels, count)
        yield batches


@contextlib.contextmanager
def serving_metrics(report: Report, host: str, port: int, *, own_user_only: bool) -> Iterator[str]:
    """Answer scrapes from threads, and yield the URL."""
    from http.server import ThreadingHTTPServer

    try:
        from prometheus_client import CollectorRegistry, MetricsHandler
    except ImportError as error:
        raise ImportError("--metrics-port needs an extra: pip install 'zmqvec[metrics]'") from error
    registry = CollectorRegistry()
    registry.register(_Collector(report))  # type: ignore[arg-type]
    host = "0.0.0.0" if host == "*" else host.strip("[]")

    class Handler(MetricsHandler.factory(registry)):  # type: ignore[misc]
        timeout = _REQUEST_SECONDS

        def do_GET(self) -> None:
            if own_user_only and not is_own_user(self.connection):
                self.send_error(403, "Only the worker's own user may read this; --metrics-host admits others")
            else:
                super().do_GET()

    class Server(ThreadingHTTPServer):
        def handle_error(self, *_: Any) -> None:
            """A scraper that hangs up is no news for the log."""

    try:
        Server.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        server = Server((host, port), Handler)
    except (OSError, UnicodeError) as error:
        raise OSError(
            f"cannot serve metrics on {host}, port {port}: {error}. Change --metrics-port or --metrics-host"
        ) from error
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()
