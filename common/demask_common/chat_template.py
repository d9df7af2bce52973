"""A checkpoint's chat template.

It is rendered in a sandbox, under the conventions that its authors wrote it for.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from demask.errors import invalid
from demask_common.seals import SEARCHES, Seals

COMPARING_TESTS = ("in", "==", "eq", "equalto", "!=", "ne")
# A caller's variables may not replace these, or the named tokens.
OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")
# It is added to a message that is to be continued, and shows where that message ends.
CUT_HERE = "DEMASK_CUT_HERE"
# A template is a program, and a caller's values can make it fail in any of these ways.
FAILURES = (
    *(jinja2.TemplateError, ArithmeticError, AttributeError, LookupError, RecursionError),
    *(TypeError, ValueError),
)


class ChatTemplate:
    """With `seals`, the markers in the template's own text come out sealed.

    A caller's strings reach the template unchanged, wherever they lie, and its tests see no seals.
    """

    def __init__(
        self, source: str, named_tokens: Mapping[str, str], seals: Seals | None = None
    ) -> None:
        seals = seals or Seals()
        environment = _Sandbox(seals)
        tree = environment.parse(source)
        self.variables = meta.find_undeclared_variables(environment.parse(source))
        self._attributes = {node.attr for node in tree.find_all(nodes.Getattr)}
        self._reserved = {*OWN_VARIABLES, *named_tokens}
        self.literals = list(named_tokens.values())  # all the text that it can write or test for
        for data in tree.find_all(nodes.TemplateData):
            self.literals.append(data.data)
            data.data = seals.seal_literal(data.data)
        for constant in tree.find_all(nodes.Const):
            if isinstance(constant.value, str):
                self.literals.append(constant.value)
                constant.value = seals.seal_literal(constant.value)
        for comparison in list(tree.find_all(nodes.Compare)):
            comparison.expr = _unsealed(comparison.expr)
            for operand in comparison.ops:
                operand.expr = _unsealed(operand.expr)
        tree.set_environment(environment)

        tokens = {name: seals.seal_literal(spelling) for name, spelling in named_tokens.items()}
        helpers = {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(seals.unseal(pattern)),
        }
        self._template = environment.from_string(tree, {**tokens, **helpers})
        self._seals = seals

    def reads_key(self, key: str) -> bool:
        """Whether it looks anywhere for this key, as in `message.key` or `message['key']`."""
        return key in self._attributes or key in self.literals

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> str:
        """A caller's strings must be valid Unicode, as protobuf's are, or they could hold seals."""
        variables = variables or {}
        if taken := self._reserved & variables.keys():
            raise invalid(f"chat_template_kwargs cannot set {min(taken)}", "chat_template_kwargs")
        if continue_final_message:
            *earlier, final = messages
            messages = [*earlier, {**final, "content": f"{final['content']}{CUT_HERE} "}]
        context = {
            "documents": None,
            **variables,
            "messages": messages,
            "tools": tools or None,
            "add_generation_prompt": not continue_final_message,
        }
        try:
            text = self._template.render(context)
        except FAILURES as error:
            cause = self._seals.unseal(str(error))
            raise invalid(
                f"the model's chat template refused these messages: {cause:.200}", "messages"
            ) from None
        return _cut_after_final_message(text) if continue_final_message else text


def _cut_after_final_message(text: str) -> str:
    before, found, after = text.rpartition(CUT_HERE)
    if not found:
        raise invalid(
            "continue_final_message cannot apply: the chat template leaves that message out",
            "continue_final_message",
        )
    # A template that trimmed the space after the mark would have trimmed the message's end too.
    return before if after.startswith(" ") else before.rstrip()


class _Sandbox(ImmutableSandboxedEnvironment):
    """Its searches and comparisons take a sealed marker for the plain one."""

    def __init__(self, seals: Seals) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self._seals = seals
        self.filters["tojson"] = self._to_json
        self.filters["unseal"] = seals.unseal_operand
        self.filters["replace"] = self._replace
        for name in COMPARING_TESTS:
            self.tests[name] = self._unsealing(self.tests[name])

    def call(self, context: Context, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, str) and function.__name__ in SEARCHES:
            # Jinja adds these to each call in a loop or a block, for functions that take a context.
            keywords.pop("_loop_vars", None)
            keywords.pop("_block_vars", None)
            return self._seals.search(owner, function.__name__, *arguments, **keywords)
        return super().call(context, function, *arguments, **keywords)

    def _to_json(self, value: object, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own filter would escape HTML."""
        if ensure_ascii:  # It would spell out the seals as escapes.
            value = json.loads(self._seals.unseal(json.dumps(value, ensure_ascii=False)))
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    def _replace(self, text: object, old: object, new: object, count: int | None = None) -> Any:
        limit = -1 if count is None else count
        return self._seals.search(str(text), "replace", str(old), str(new), limit)

    def _unsealing(self, test: Any) -> Callable[..., bool]:
        return lambda *operands: test(*map(self._seals.unseal_operand, operands))


def _unsealed(expression: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(expression, "unseal", [], [], None, None, lineno=expression.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
