from collections.abc import Generator, Sequence
from typing import Self, Unpack

import grpc

from demask.channels import CHANNEL_OPTIONS, DEFAULT_ADDRESS
from demask.errors import translating_errors
from demask.replies import Event, Reply
from demask.requests import Options, Prompt, build, deadline_in, generate_request, tokenize_request
from demask.v1 import inference_pb2 as pb
from demask.v1.inference_pb2_grpc import InferenceStub


class Client:
    """A connection to a router, safe to share among threads. Timeouts are in seconds; failures raise DemaskError."""

    def __init__(self, address: str = DEFAULT_ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = InferenceStub(self._channel)

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Reply:
        """Returns the whole answer to chat messages, raw text or token ids."""
        with translating_errors():
            return Reply.from_message(
                self._stub.Generate(generate_request(prompt, options), timeout=deadline_in(timeout))
            )

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[Event, None, None]:
        """Yields the answer as it is written. Closing the generator, or dropping it, cancels the work."""
        call = self._stub.GenerateStream(generate_request(prompt, options), timeout=deadline_in(timeout))
        try:
            with translating_errors():
                yield from map(Event.from_message, call)
        finally:
            call.cancel()

    def tokenize(self, prompt: Prompt, *, timeout: float | None = None) -> list[int]:
        """Returns the ids that `generate` would use for chat messages or raw text."""
        with translating_errors():
            return list(self._stub.Tokenize(tokenize_request(prompt), timeout=deadline_in(timeout)).token_ids)

    def detokenize(
        self, token_ids: Sequence[int], *, keep_control_tokens: bool = False, timeout: float | None = None
    ) -> str:
        request = build(pb.DetokenizeRequest, token_ids=token_ids, keep_control_tokens=keep_control_tokens)
        with translating_errors():
            return self._stub.Detokenize(request, timeout=deadline_in(timeout)).text

    def model_info(self, *, timeout: float | None = None) -> pb.ModelInfo:
        with translating_errors():
            return self._stub.GetModelInfo(pb.GetModelInfoRequest(), timeout=deadline_in(timeout)).model

    def close(self) -> None:
        """Cancels any calls in progress."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
