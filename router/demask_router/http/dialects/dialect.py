"""What all dialects share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NotRequired

from typing_extensions import TypedDict  # pydantic cannot describe Python 3.11's own.

from demask import Options, Prompt
from demask.errors import DemaskError, invalid
from demask.requests import generate_request
from demask.v1 import inference_pb2 as pb
from demask_router.answer import join_commits
from demask_router.call import Call
from demask_router.http.bodies import Body, Json
from demask_router.http.event_stream import ServerEvent
from demask_router.model import Model

ANY_OBJECT = {"type": "object"}
OPENAI_LABELS = (
    *("user", "metadata", "safety_identifier", "service_tier", "store"),
    *("prompt_cache_key", "prompt_cache_retention"),
)


class Generation(Body):
    """A body that asks for text. Any option of the Python client may be among its fields."""

    passed_on = Options.__annotations__.keys() - {
        "drafts",
        "logprobs",
        "top_logprobs",
        "return_tail",
    }
    id_prefix: ClassVar[str]
    reply_type: ClassVar[type]

    stream: bool = False
    return_token_ids: bool = False
    """Adds the ids of the prompt and of the answer to the reply."""

    @abstractmethod
    def prompts(self, model: Model) -> list[Prompt]: ...

    @abstractmethod
    def translated_options(self, model: Model) -> Json:
        """The client's options for which this dialect has fields of its own."""

    @abstractmethod
    def writer(self, call: Call) -> "Writer": ...

    def choices_per_prompt(self) -> int:
        return 1

    def requests(self, model: Model) -> list[pb.GenerateRequest]:
        """One for each prompt."""
        options: Any = self.options(model)
        return [generate_request(prompt, options) for prompt in self.prompts(model)]

    def options(self, model: Model) -> Json:
        options = dict(self.model_extra or {})
        for name, value in self.translated_options(model).items():
            if name == "chat_template_kwargs" and isinstance(options.get(name), dict):
                options[name] = value | options[name]
            elif value is not None and options.setdefault(name, value) != value:
                others = [each for each in self.sources.get(name, ()) if each != name]
                given = next((each for each in others if each in self.model_fields_set), name)
                raise invalid(f"{name} and {given} disagree", given)
        return options


def thinking_switch(model: Model, is_on: bool) -> Json:
    """The variables that turn thinking on or off, if the model's template has such a switch."""
    template = model.tokenizer and model.tokenizer.template
    if template and "enable_thinking" in template.variables:
        return {"enable_thinking": is_on}
    return {}


class Work(TypedDict):
    """What demask adds to a finished answer in every dialect."""

    steps: NotRequired[int]
    seed: NotRequired[int]
    weights_version: NotRequired[str]
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]


class Writer(ABC):
    """Takes the events of all of a call's choices, in any interleaving.

    Its methods that return events need the call to have begun, so that its model is settled.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self.commits: list[list[pb.Commit]] = [[] for _ in range(call.choices)]
        self.endings: dict[int, pb.Ending] = {}

    def record(self, index: int, event: pb.GenerateStreamResponse) -> None:
        if event.HasField("ending"):
            self.endings[index] = event.ending
        elif event.HasField("commit"):
            self.commits[index].append(event.commit)

    def answer(self, index: int = 0) -> pb.GenerateResponse:
        """All that has been recorded of a choice."""
        return join_commits(self.commits[index])

    @abstractmethod
    def whole(self) -> Any:
        """The reply without a stream, once every event has been recorded."""

    @abstractmethod
    def opening(self) -> Iterator[ServerEvent]: ...

    @abstractmethod
    def relay(self, index: int, event: pb.GenerateStreamResponse) -> Iterator[ServerEvent]:
        """What a stream says of an event that has just been recorded."""

    @abstractmethod
    def closing(self) -> Iterator[ServerEvent]: ...

    @abstractmethod
    def failure(self, error: DemaskError) -> Iterator[ServerEvent]:
        """It ends a stream in place of `closing`, even one whose call has not begun."""
