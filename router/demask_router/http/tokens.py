"""The bodies and replies of /tokenize and /detokenize, in vLLM's form."""

from typing import Any

from typing_extensions import TypedDict

from demask.errors import Reason, invalid, unsupported
from demask.fields import build
from demask.requests import TemplateOptions, tokenize_request
from demask.v1 import inference_pb2 as pb
from demask_router.http.bodies import Body, Items
from demask_router.http.dialects.completions import ChatMessage, check_generation_prompt
from demask_router.model import Model


class TokenizeBody(Body):
    """Returns the ids that a generation would use for `prompt` or for `messages`."""

    passed_on = TemplateOptions.__annotations__.keys()
    sources = {"prompt": ("messages",), "text": ("prompt",)}

    model: str = ""
    prompt: str | None = None
    messages: Items[ChatMessage] = []
    return_token_strs: bool = False
    add_generation_prompt: bool | None = None
    """It must be the opposite of `continue_final_message`."""
    add_special_tokens: bool = False
    """It is accepted where the tokenizer would add none."""

    def request(self, model: Model) -> pb.TokenizeRequest:
        if (self.prompt is None) == (not self.messages):
            reason = Reason.INVALID_VALUE if self.messages else Reason.MISSING_REQUIRED_PARAMETER
            raise invalid("give either prompt or messages", "prompt", reason)
        tokenizer = model.tokenizer_for("/tokenize", "model")
        if self.add_special_tokens and tokenizer.backend.num_special_tokens_to_add(False):
            message = "add_special_tokens is not supported: spell them in the prompt"
            raise unsupported(message, "add_special_tokens")
        options: Any = self.model_extra
        if self.prompt is not None:
            return tokenize_request(self.prompt, self.model, options)
        check_generation_prompt(self.add_generation_prompt, options)
        turns = [message.as_turn() for message in self.messages]
        return tokenize_request(turns, self.model, options)


class Tokenized(TypedDict):
    tokens: list[int]
    token_strs: list[str] | None
    count: int
    max_model_len: int


class DetokenizeBody(Body):
    """Returns the text of token ids, with control tokens spelled out."""

    sources = {"token_ids": ("tokens",)}

    model: str = ""
    tokens: Items[int]

    def request(self) -> pb.DetokenizeRequest:
        return build(pb.DetokenizeRequest, token_ids=self.tokens, keep_control_tokens=True)


class Detokenized(TypedDict):
    prompt: str


class TokenCount(TypedDict):
    input_tokens: int
