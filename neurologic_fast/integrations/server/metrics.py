"""What /metrics reports. No label holds anything that a client wrote."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ...engine.engine import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace="neurologic", registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, namespace="neurologic", registry=registry, buckets=_SECONDS)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(name, text, namespace="neurologic", registry=registry)

        self.requests = counter("requests", "Ended requests. Status 499: the client left.", "route", "status")
        self.tokens = counter("tokens", "Tokens of whole replies. Cached ones are prompt tokens too.", "kind")
        self.choices = counter("choices", "Choices, by whether they meet their constraints.", "satisfied")
        self.first_text = histogram("time_to_first_token_seconds", "Until a stream's first text.")
        self.duration = histogram("request_duration_seconds", "Until a completion's last byte.")
        self.open = gauge("requests_open", "Requests that are being compiled, wait or run. --max-queue bounds them.")
        gauge("tasks_running", "Searches that hold rows in the engine.").set_function(lambda: engine.running)
        gauge("prefix_cache_tokens", "Tokens in the prefix cache.").set_function(
            lambda: engine.runner.pool.cache.tokens
        )
