"""A router also counts by tenant."""

from demask_common.metrics import TOKEN_KINDS, Metrics, RequestRecord


class RouterMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__("router")
        self.failovers = self.model_counter("failovers", "Requests moved because a shard failed")
        self.tenant_in_flight = self.gauge("tenant_in_flight", "Requests being served", "tenant")
        self._tenant_requests = self.counter(
            "tenant_requests", "Requests that ended", "tenant", "outcome"
        )
        self._tenant_tokens = self.counter(
            "tenant_tokens", "Tokens read and written", "tenant", "kind", "model"
        )
        self._tenants: set[str] = set()
        self._models: set[str] = set()

    def add_model(self, model: str) -> None:
        super().add_model(model)
        self._models.add(model)
        for tenant in self._tenants:
            self._add_usage(tenant, model)

    def add_tenant(self, tenant: str) -> None:
        """Begins the tenant's series at 0, so that its first request shows as an increase."""
        self._tenants.add(tenant)
        self.tenant_in_flight.labels(tenant)
        for outcome in ("ok", "rate_limited"):
            self._tenant_requests.labels(tenant, outcome)
        for model in self._models:
            self._add_usage(tenant, model)

    def _add_usage(self, tenant: str, model: str) -> None:
        for kind in TOKEN_KINDS:
            self._tenant_tokens.labels(tenant, kind, model)

    def _observe(self, record: RequestRecord, outcome: str) -> None:
        super()._observe(record, outcome)
        if record.tenant:  # A call with a wrong key has none.
            self._tenant_requests.labels(record.tenant, outcome).inc()
            for kind, count in record.tokens_by_kind().items():
                self._tenant_tokens.labels(record.tenant, kind, record.model).inc(count)
