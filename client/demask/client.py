from collections.abc import Generator, Sequence
from typing import Any, Self, Unpack

from demask.channels import (
    DEFAULT_ADDRESS,
    Tls,
    check_address,
    key_metadata,
    open_channel,
    trace_metadata,
)
from demask.errors import calling
from demask.fields import build
from demask.infilling import Infilled, Part, infill_request
from demask.replies import Event, Reply
from demask.requests import (
    Options,
    Prompt,
    TemplateOptions,
    deadline_in,
    generate_request,
    group_request,
    tokenize_request,
)
from demask.scoring import Continuation, Score, ScoreOptions, score_request
from demask.v1 import inference_pb2 as pb
from demask.v1.inference_pb2_grpc import InferenceStub


class Client:
    """A connection to a router, safe to share among threads.

    Timeouts are in seconds; failures raise DemaskError.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | None = None
    ) -> None:
        self._metadata = key_metadata(api_key)
        self._address = check_address(address)
        self._channel = open_channel(address, tls)
        self._stub = InferenceStub(self._channel)

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Reply:
        """Returns the whole answer to chat messages, raw text or token ids."""
        request = generate_request(prompt, options)
        with calling(self._address):
            response = self._stub.Generate(request, **self._call_options(timeout))
        return Reply.from_message(response)

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[Event, None, None]:
        """Yields the answer as it is written.

        Closing the generator, or dropping it, cancels the work.
        """
        request = generate_request(prompt, options)
        call = self._stub.GenerateStream(request, **self._call_options(timeout))
        try:
            with calling(self._address):
                yield from map(Event.from_message, call)
        finally:
            call.cancel()

    def generate_group(
        self, prompt: Prompt, n: int, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[Reply]:
        """Returns n answers that share one prefill. Reply i is that of the seed plus i."""
        request = group_request(prompt, n, options)
        with calling(self._address):
            response = self._stub.GenerateGroup(request, **self._call_options(timeout))
        return [Reply.from_message(reply) for reply in response.replies]

    def infill(
        self, parts: Sequence[Part], *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Infilled:
        """Fills each Hole among the parts, which are otherwise raw text or token ids."""
        request = infill_request(parts, options)
        with calling(self._address):
            response = self._stub.Infill(request, **self._call_options(timeout))
        return Infilled.from_message(response)

    def score(
        self,
        prompt: Prompt,
        continuation: Continuation,
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> Score:
        """How likely the continuation is after the prompt. No stop id is added to it."""
        request = score_request(prompt, continuation, options)
        with calling(self._address):
            response = self._stub.Score(request, **self._call_options(timeout))
        return Score.from_message(response)

    def tokenize(
        self,
        prompt: Prompt,
        *,
        timeout: float | None = None,
        model: str | None = None,
        **options: Unpack[TemplateOptions],
    ) -> list[int]:
        """Returns the ids that `generate` would use for chat messages or raw text."""
        request = tokenize_request(prompt, model, options)
        with calling(self._address):
            response = self._stub.Tokenize(request, **self._call_options(timeout))
        return list(response.token_ids)

    def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        keep_control_tokens: bool = False,
        timeout: float | None = None,
        model: str | None = None,
    ) -> str:
        request = build(
            pb.DetokenizeRequest,
            token_ids=token_ids,
            keep_control_tokens=keep_control_tokens,
            model=model,
        )
        with calling(self._address):
            return self._stub.Detokenize(request, **self._call_options(timeout)).text

    def model_info(self, *, timeout: float | None = None, model: str | None = None) -> pb.ModelInfo:
        response = self._get_model_info(timeout, model)
        return response.model

    def models(self, *, timeout: float | None = None) -> list[pb.ModelInfo]:
        """The first answers calls that name no model."""
        response = self._get_model_info(timeout)
        return list(response.models) or [response.model]  # An older router has only one.

    def shards(self, *, timeout: float | None = None) -> list[pb.ShardInfo]:
        response = self._get_model_info(timeout)
        return list(response.shards)

    def status(self, *, timeout: float | None = None) -> pb.GetStatusResponse:
        """The router, its models and its shards. It answers at once, even if none is ready."""
        with calling(self._address):
            return self._stub.GetStatus(pb.GetStatusRequest(), **self._call_options(timeout))

    def _get_model_info(
        self, timeout: float | None, model: str | None = None
    ) -> pb.GetModelInfoResponse:
        request = build(pb.GetModelInfoRequest, model=model)
        with calling(self._address):
            return self._stub.GetModelInfo(request, **self._call_options(timeout))

    def _call_options(self, timeout: float | None) -> dict[str, Any]:
        return {"timeout": deadline_in(timeout), "metadata": self._metadata + trace_metadata()}

    def close(self) -> None:
        """Cancels any calls in progress."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
