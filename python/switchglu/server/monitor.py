"""What an operator sees of the requests: Prometheus's metrics, and a line in the log for each.

Neither has any of a request's text.
"""

import asyncio
import os
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

import prometheus_client as prometheus
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from .. import _core
from .completion import Completion

COMPLETION = web.RequestKey("completion", Completion)
STREAM_STATUS = web.RequestKey("stream_status", int)
"""A stream that ends badly has this status, though it has sent 200."""
HUNG_UP = 499  # As nginx calls it.

_PROBES = ("/health", "/metrics")
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_MAX_LINES = 4096


class _Log:
    """Writes to standard error. Where nobody reads that, lines are dropped and no request waits."""

    def __init__(self) -> None:
        self._lines: queue.Queue[str | None] = queue.Queue(_MAX_LINES)
        self._thread = threading.Thread(target=self._work, name="log", daemon=True)
        self._thread.start()

    def write(self, line: str | None) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def close(self) -> None:
        self.write(None)
        self._thread.join(0.5)

    def _work(self) -> None:
        with suppress(OSError):
            for line in iter(self._lines.get, None):
                os.write(2, f"{line}\n".encode())


class Monitor:
    def __init__(self, batcher: _core.Batcher) -> None:
        self._batcher, self._log = batcher, _Log()
        self._registry = registry = prometheus.CollectorRegistry()
        registry.register(self)
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"switchglu_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> prometheus.Histogram:
            return prometheus.Histogram(
                f"switchglu_{name}_seconds", meaning, buckets=_SECONDS, registry=registry
            )

        self._requests = counter("requests", "Requests that have ended.", "route", "status")
        self._prompt = counter("prompt_tokens", "Tokens in the prompts of ended requests.")
        self._cached = counter("cached_tokens", "Those of them that the prefix cache had.")
        self._new = counter("generated_tokens", "Tokens that ended requests got.")
        self._first_token = histogram(
            "time_to_first_token", "From a request's start to its first token."
        )
        self._each_token = histogram(
            "time_per_output_token", "A request's mean after its first token."
        )
        self._duration = histogram(
            "request_duration", "From a generating request's start to its end."
        )

    def close(self) -> None:
        self._log.close()

    def collect(self) -> Iterator[Metric]:
        batcher = self._batcher
        yield GaugeMetricFamily("switchglu_running_sequences", "In the batch.", batcher.running)
        yield GaugeMetricFamily(
            "switchglu_waiting_sequences", "For a slot or for pages.", batcher.waiting
        )
        yield GaugeMetricFamily(
            "switchglu_kv_cache_usage_ratio", "Held by running sequences.", batcher.cache_usage
        )
        yield CounterMetricFamily(
            "switchglu_preemptions", "For lack of pages.", batcher.preemptions
        )
        drafts = batcher.drafts
        yield CounterMetricFamily("switchglu_drafted_tokens", "By speculation.", drafts.made)
        yield CounterMetricFamily("switchglu_accepted_tokens", "Of those.", drafts.accepted)

    async def metrics(self, request: web.Request) -> web.Response:
        body = prometheus.generate_latest(self._registry)
        return web.Response(
            body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        )

    @web.middleware
    async def watch(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        began, status = time.monotonic(), 500
        try:
            response = await handler(request)
            status = request.get(STREAM_STATUS, response.status)
            return response
        except asyncio.CancelledError:
            status = HUNG_UP
            raise
        finally:
            self._record(request, status, began)

    def _record(self, request: web.Request, status: int, began: float) -> None:
        resource, ended = request.match_info.route.resource, time.monotonic()
        route = "unknown" if resource is None else resource.canonical  # A path may hold text.
        if route in _PROBES and status == 200:
            return
        self._requests.labels(route, status).inc()
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        fields = [f"{now} {route} {status} seconds={ended - began:.3f}"]
        completion = request.get(COMPLETION)
        if completion is not None and (first := completion.first_token_time):
            usage = completion.usage()
            self._prompt.inc(usage.prompt)
            self._cached.inc(usage.cached)
            self._new.inc(usage.new)
            self._first_token.observe(first - began)
            self._duration.observe(ended - began)
            if (longest := max(len(choice.reply.ids) for choice in completion.choices)) > 1:
                self._each_token.observe((ended - first) / (longest - 1))
            finishes = ",".join(sorted({choice.finish or "none" for choice in completion.choices}))
            fields += [
                f"first_token={first - began:.3f} prompt={usage.prompt} cached={usage.cached}",
                f"new={usage.new} finish={finishes}",
            ]
        self._log.write(" ".join(fields))
