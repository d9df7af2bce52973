"""The one grammar that holds a whole answer to its form. Only a compiler's process runs this."""

import re
from collections.abc import Mapping

from demask.errors import DemaskError, Reason, invalid, unsupported
from demask_common.checks import MAX_GRAMMAR_BYTES
from demask_common.grammar.rules import SPACE, Rules, literal
from demask_common.grammar.schemas import enforceable, resolve
from demask_common.grammar.tokenizer import GrammarTokenizer
from demask_router.structure.form import Form, Thinking
from demask_router.structure.syntaxes.syntax import Function, Writer
from demask_router.structure.tools import Tool

# llguidance's errors have no types. These words only choose between two reasons for a refusal.
UNSUPPORTED_WORDS = ("not supported", "unsupported", "unimplemented", "only supported")
PLACE = re.compile(r"\bat (\d+)\((\d+)\): ")  # a line and a column, in an error of llguidance's


def compile_form(form: Form, marker_ids: Mapping[str, int], tokenizer: GrammarTokenizer) -> str:
    """Returns a grammar that a shard can run, or raises an error that names the field at fault."""
    if form.constraint and form.constraint.field == "grammar":
        # It must be whole on its own, or its braces could close the rule that it is nested in.
        _check("%llguidance {}\n" + form.constraint.texts[0], tokenizer, "grammar")
    grammar = _FormRules(form, marker_ids, tokenizer).grammar()
    _check(grammar, tokenizer, form.field)
    return grammar


def _check(grammar: str, tokenizer: GrammarTokenizer, field: str) -> None:
    """Does what a shard will do, as far as the first mask."""
    if len(grammar.encode()) > MAX_GRAMMAR_BYTES:
        raise invalid(f"{field} makes a grammar of more than {MAX_GRAMMAR_BYTES} bytes", field)
    matcher = tokenizer.compile(grammar)
    if warnings := matcher.get_grammar_warnings():
        raise unsupported(f"{field} cannot be enforced: {_cause(warnings[0])}", field)
    matcher.compute_bitmask()
    if matcher.is_error():
        cause = _with_callers_place(_cause(matcher.get_error()), field)
        refuse = unsupported if any(x in cause.lower() for x in UNSUPPORTED_WORDS) else invalid
        raise refuse(f"{field} cannot be compiled: {cause}", field)
    if matcher.is_stopped() and not matcher.is_accepting():
        raise invalid(f"no answer can fit {field}", field)


def _cause(error: str) -> str:
    """Leaves out the numbered lines of the grammar that llguidance quotes."""
    lines = [line.strip() for line in error.splitlines()]
    kept = [line for line in lines if line.lstrip("0123456789 ")[:1] not in ("|", "^", "")]
    return " ".join(line[:200] for line in kept)[:400]


def _with_callers_place(cause: str, field: str) -> str:
    """Only a grammar has lines of the caller's, and its check puts one line before them."""
    if field != "grammar":
        return PLACE.sub("", cause)
    return PLACE.sub(lambda place: f"at line {int(place[1]) - 1}, column {place[2]}: ", cause)


class _FormRules:
    def __init__(
        self, form: Form, marker_ids: Mapping[str, int], tokenizer: GrammarTokenizer
    ) -> None:
        self._form = form
        # The other markers are plain text to a grammar.
        self._marker_ids = {text: i for text, i in marker_ids.items() if tokenizer.is_special(i)}
        self._tokenizer = tokenizer
        self._rules = Rules()

    def grammar(self) -> str:
        form = self._form
        bodies = []
        if form.constraint and not (form.calls and form.calls.forced):
            bodies.append(form.constraint.rule(self._rules, form.any_key_order))
        if form.calls:
            bodies.append(self._calls())
        body = self._rules.rule(" | ".join(bodies))
        if form.thinking is Thinking.NONE:
            return self._rules.grammar(body)
        return self._rules.grammar(f"{self._thought()} {body}")

    def _thought(self) -> str:
        form, thought = self._form, self._form.thought
        if form.thinking is Thinking.EMPTY:
            rest = self._marker(thought.closing)
        else:
            rest = self._text_through(thought.closing)
        if thought.gap and form.constraint and form.constraint.field != "json_schema":
            # Otherwise the parser could not tell the content's own line breaks from these.
            rest += f" {literal(thought.gap)}"
        if form.thinking is Thinking.OPENED:
            return rest
        head = self._marker(thought.opening)
        if thought.label:
            head += " " + literal(f"{thought.label}\n")
        return f"({head} {rest})?"

    def _calls(self) -> str:
        calls, syntax = self._form.calls, self._form.syntax
        assert calls and syntax
        writer = Writer(self._rules, self._marker, self._form.any_key_order, calls.parallel)
        body = syntax.body_rule(writer, [self._function(tool) for tool in calls.tools])
        rest = self._rules.rule(f"{body} {self._marker(syntax.closing)}")
        if calls.forced or self._form.constraint:
            call = self._rules.rule(f"{self._marker(syntax.opening)} {rest} {SPACE}")
            return f"{SPACE} {call}{'+' if calls.parallel else ''}"
        call = self._rules.rule(f"{self._text_through(syntax.opening)} {rest}")
        text = self._rules.text_without([syntax.opening])
        return f"{call}* {text}?" if calls.parallel else f"{call} | {text}?"

    def _function(self, tool: Tool) -> Function:
        """A schema binds if its tool is strict or the call is forced."""
        assert self._form.calls
        any_object = Function(tool.name, {"type": "object"}, tool.field)
        if not tool.strict and not self._form.calls.forced:
            return any_object
        try:
            return self._enforced(tool)
        except DemaskError as error:
            if tool.strict is False and error.reason == Reason.UNSUPPORTED_PARAMETER:
                return any_object
            raise

    def _enforced(self, tool: Tool) -> Function:
        schema = enforceable(tool.parameters, tool.field)
        definitions = schema.pop("$defs")
        root = resolve(schema, definitions)
        if not isinstance(root, dict) or root.get("type", "object") not in ("object", ["object"]):
            raise invalid(f"{tool.field} must describe an object", tool.field)
        parameters = {**root, "type": "object", "$defs": definitions}
        function = Function(tool.name, parameters, tool.field)

        # Each is checked alone, so that an error names its tool.
        assert self._form.syntax
        rules = Rules()
        writer = Writer(rules, self._marker, self._form.any_key_order, parallel=False)
        start = self._form.syntax.body_rule(writer, [function])
        _check(rules.grammar(start), self._tokenizer, tool.field)
        return function

    def _marker(self, spelling: str) -> str:
        if spelling in self._marker_ids:
            return f"<[{self._marker_ids[spelling]}]>"
        return literal(spelling)

    def _text_through(self, marker: str) -> str:
        if marker not in self._marker_ids:
            return self._rules.text_through(marker)
        # The parser reads text, so the marker spelled in pieces would count as the marker too.
        return f"{self._rules.text_without([marker])}? {self._marker(marker)}"
