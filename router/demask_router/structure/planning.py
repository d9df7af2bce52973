"""Decides the form of a request's answer, and gets the grammar for it."""

from demask.errors import invalid, unsupported
from demask.v1 import inference_pb2 as pb
from demask_common.grammar.constraints import Constraint
from demask_router.model import Model
from demask_router.prompts import Prompt
from demask_router.structure.form import CHANNEL, THINK_TAGS, Form, Thinking
from demask_router.structure.syntaxes import syntax_of
from demask_router.structure.tools import allowed_calls
from demask_router.tokenizer import ModelTokenizer

MAX_CONSTRAINT_CHARACTERS = 250_000
MAX_CHOICES = 10_000
ENDING_TOKENS = 16  # These hold a marker that ends a prompt, even if it is spelled byte by byte.
CHANNEL_HEAD = CHANNEL.opening + CHANNEL.label
CHANNEL_SWITCH = "<|think|>"  # A prompt with this token asks for thinking in the channel.


def constraint_of(request: pb.GenerateRequest) -> Constraint | None:
    given = [
        Constraint(field, (getattr(request, field),))
        for field in ("json_schema", "regex", "grammar")
        if request.HasField(field)
    ]
    if len(request.choice) > MAX_CHOICES:
        message = f"choice has {len(request.choice)} strings; the limit is {MAX_CHOICES}"
        raise invalid(message, "choice")
    if request.choice:
        given.append(Constraint("choice", tuple(request.choice)))
    if not given:
        return None
    field = given[-1].field
    if len(given) > 1:
        raise invalid(f"{field} cannot go with {given[0].field}: give one constraint", field)
    size = sum(map(len, given[0].texts))
    if size > MAX_CONSTRAINT_CHARACTERS:
        message = f"{field} has {size} characters; the limit is {MAX_CONSTRAINT_CHARACTERS}"
        raise invalid(message, field)
    return given[0]


def form_of(request: pb.GenerateRequest, prompt: Prompt, model: Model) -> Form:
    constraint = constraint_of(request)
    calls = allowed_calls(request, prompt.tools)
    syntax = None
    if calls:
        syntax = syntax_of(model.tokenizer_for("tools", "tools").template_text)
        if syntax is None:
            raise unsupported(
                f"tools is not supported by {model.info.name}: "
                "its chat template writes calls in a syntax that this router cannot read",
                "tools",
            )
    is_bound = bool(constraint or (calls and calls.forced))
    thinking, thought = Thinking.NONE, THINK_TAGS
    if model.tokenizer and request.HasField("chat"):
        template_text = model.tokenizer.template_text
        if CHANNEL_HEAD in template_text:
            thought = CHANNEL
            thinking = _thinking_in_channel(request, prompt, model.tokenizer, is_bound)
        elif THINK_TAGS.opening in template_text and (is_bound or _expects_reasoning(request)):
            thinking = _thinking_in_tags(request, prompt, model.tokenizer, is_bound)
    return Form(thinking, constraint, calls, syntax, request.any_key_order, thought)


def _expects_reasoning(request: pb.GenerateRequest) -> bool:
    """The caller of a plain chat may read nothing but `text`, so thinking stays there."""
    has_reasoning = any(message.reasoning for message in request.chat.messages)
    return bool(request.tools or request.chat_template_kwargs or has_reasoning)


def _thinking_in_tags(
    request: pb.GenerateRequest, prompt: Prompt, tokenizer: ModelTokenizer, is_bound: bool
) -> Thinking:
    """`is_bound` says that the content may not be free text."""
    assert tokenizer.template
    opening, closing = THINK_TAGS.opening, THINK_TAGS.closing
    begun = _begun_answer(request)
    ending = _ending(prompt, tokenizer)
    if ending.endswith(opening) or begun.rfind(opening) > begun.rfind(closing):
        return Thinking.OPENED
    if ending.endswith(closing) or begun:
        return Thinking.NONE
    if is_bound and "enable_thinking" not in tokenizer.template.variables:
        return Thinking.NONE  # Such a template only tidies up thoughts in the history.
    if is_bound and prompt.forbids_thinking:
        return Thinking.NONE
    return Thinking.OPTIONAL


def _thinking_in_channel(
    request: pb.GenerateRequest, prompt: Prompt, tokenizer: ModelTokenizer, is_bound: bool
) -> Thinking:
    """Even a plain chat is parsed: the markers have no text, so the label would pass for content.

    The model may open the channel whatever the prompt says, unless a grammar keeps it from that.
    """
    begun = _begun_answer(request)
    ending = _ending(prompt, tokenizer)
    if ending.endswith(CHANNEL_HEAD) and not begun:
        return Thinking.OPENED
    if not is_bound:
        return Thinking.OPTIONAL
    if ending.endswith(CHANNEL.closing) or begun:
        return Thinking.NONE
    switch_id = tokenizer.added_ids([CHANNEL_SWITCH]).get(CHANNEL_SWITCH)
    return Thinking.OPTIONAL if switch_id in prompt.token_ids else Thinking.EMPTY


def _begun_answer(request: pb.GenerateRequest) -> str:
    return request.chat.messages[-1].content if request.continue_final_message else ""


def _ending(prompt: Prompt, tokenizer: ModelTokenizer) -> str:
    return tokenizer.decode(prompt.token_ids[-ENDING_TOKENS:], keep_control_tokens=True).rstrip()


async def grammar_of(request: pb.GenerateRequest, form: Form, model: Model) -> str:
    """It is empty if the form needs none."""
    if not form.needs_grammar:
        return ""
    subject = form.field if form.constraint else "a forced or strict call of tools"
    tokenizer = model.tokenizer_for(subject, form.field)
    if not model.info.has_grammar:
        raise unsupported(
            f"{subject} needs a grammar, which the shards of {model.info.name} cannot follow: they "
            "run the sglang engine or an older release, or llguidance cannot read the tokenizer",
            form.field,
        )
    if request.ignore_eos:
        message = f"ignore_eos cannot go with {subject}, whose grammar ends the answer by a stop id"
        raise invalid(message, "ignore_eos")
    return await model.compiler.grammar(form, tokenizer.added_ids(form.markers))
