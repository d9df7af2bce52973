"""What a caller asks for at once, whatever protocol it came by."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from demask.v1 import inference_pb2 as pb
from demask_common.metrics import RequestRecord
from demask_common.tenants import Tenant
from demask_common.tracing import Span
from demask_router.model import Model

MAX_CHOICES = 128
# Waiting ends this many seconds before the deadline, so that the caller learns the cause.
DEADLINE_MARGIN = 0.05


class Deadline:
    def __init__(self, timeout: float | None = None) -> None:
        self._at = None if timeout is None else time.monotonic() + timeout

    def remaining(self) -> float | None:
        return None if self._at is None else max(0.0, self._at - time.monotonic())

    def wait_until(self, patience: float) -> float:
        latest = time.monotonic() + patience
        return latest if self._at is None else min(latest, self._at - DEADLINE_MARGIN)


@dataclass
class Caller:
    """Who has sent one gRPC or HTTP request, which may take several calls."""

    tenant: Tenant
    span: Span
    is_let_in: bool = False  # Once it has passed the limit on tokens, its later calls do too.

    def __post_init__(self) -> None:
        self.span.set(tenant=self.tenant.name)

    def record(self, request_id: str) -> RequestRecord:
        return RequestRecord(request_id, tenant=self.tenant.name, trace_id=self.span.trace_id)


@dataclass(eq=False)
class Call:
    """A call has `n` choices for each of its prompts, and one model answers them all."""

    caller: Caller
    requests: Sequence[pb.GenerateRequest]  # They differ only in their prompts.
    n: int = 1
    deadline: Deadline = field(default_factory=Deadline)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    parts: Sequence[pb.InfillPart] = ()  # If there are any, its one request has no prompt.
    scorings: Sequence[pb.ScoreRequest] = ()  # If there are any, the requests are their contexts.
    # The router fills in the rest. The model can change until the call has begun, which is when
    # its first event goes out.
    model: Model | None = None
    model_name: str = ""
    prompt_ids: Sequence[Sequence[int]] = ()  # for each request
    begun: bool = False
    has_sat_out_a_pause: bool = False
    earlier_crashes: int = 0  # under the models that it tried before this one

    @classmethod
    def for_scoring(
        cls, caller: Caller, requests: Sequence[pb.ScoreRequest], deadline: Deadline
    ) -> "Call":
        """They differ only in their prompts and continuations."""
        contexts = [each.context for each in requests]
        return cls(caller, contexts, deadline=deadline, scorings=requests)

    @property
    def choices(self) -> int:
        return len(self.requests) * self.n

    def request_id(self, choice: int) -> str:
        return self.id if self.choices == 1 else f"{self.id}-{choice}"
