"""Takes an answer's text apart into thinking, content and tool calls, as it arrives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from demask_router.structure.form import Form, Thinking
from demask_router.structure.syntaxes.syntax import FunctionCall


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[FunctionCall] = field(default_factory=list)


class Parser:
    """The result does not depend on how the text is cut.

    Each state is a method. It takes what it can from the held text, and returns whether it has
    moved on to another state. Text that may yet turn out to be a marker, or the white space beside
    one, stays held.
    """

    def __init__(self, form: Form) -> None:
        self.is_complete = False  # The one call that may be made has been made.
        self._form = form
        self._thought = form.thought
        self._markers_in_thought = [form.thought.closing]
        self._markers_in_content = [form.syntax.opening] if form.syntax else []
        # A grammar allows one thought, at the start, so under it a later marker is only text.
        if form.thought.anywhere and form.thinking is not Thinking.NONE and not form.needs_grammar:
            self._markers_in_thought.append(form.thought.opening)
            self._markers_in_content += [form.thought.opening, form.thought.closing]
        self._parameters = {}
        if form.calls:
            self._parameters = {tool.name: tool.parameters for tool in form.calls.tools}
        self._held = ""
        self._last = False
        self._parts = Parts()
        self._has_text = False
        self._follows_call = False
        self._searched = 0  # how much of a held call has no closing marker that counts
        states = {
            Thinking.NONE: self._content,
            Thinking.OPTIONAL: self._before_thinking,
            Thinking.EMPTY: self._before_thinking,
            Thinking.OPENED: self._start_of_thinking,
        }
        self._state: Callable[[], bool] = states[form.thinking]

    def feed(self, text: str, last: bool = False) -> Parts:
        self._held += text
        self._last = last
        self._parts = Parts()
        while not self.is_complete and self._state():
            pass
        return self._parts

    def _enter(self, state: Callable[[], bool]) -> bool:
        self._state = state
        return True

    def _take(self, length: int) -> str:
        taken, self._held = self._held[:length], self._held[length:]
        return taken

    def _before_any(self, markers: Sequence[str]) -> tuple[str, str]:
        """The held text that surely comes before all of the markers, and the first that is held."""
        found = [(self._held.index(marker), marker) for marker in markers if marker in self._held]
        if found:
            start, marker = min(found)
            return self._held[:start], marker
        if self._last:
            return self._held, ""
        return min((_before_part_of(marker, self._held) for marker in markers), key=len), ""

    def _before_thinking(self) -> bool:
        opening = self._thought.opening
        start = self._held.lstrip()
        if start.startswith(opening):
            self._held = start.removeprefix(opening)
            return self._enter(self._label)
        if opening.startswith(start) and not self._last:
            return False
        return self._enter(self._content)

    def _label(self) -> bool:
        """An answer that ends within the label has neither a thought nor content there."""
        label = self._thought.label
        if label.startswith(self._held):
            return False
        self._held = self._held.removeprefix(label)
        return self._enter(self._start_of_thinking)

    def _start_of_thinking(self) -> bool:
        self._held = self._held.lstrip("\n")
        return bool(self._held) and self._enter(self._thinking)

    def _thinking(self) -> bool:
        thought, marker = self._before_any(self._markers_in_thought)
        if marker:
            self._add_reasoning(thought.rstrip("\n"))
            self._take(len(thought) + len(marker))
            is_closed = marker == self._thought.closing
            return self._enter(self._after_thinking if is_closed else self._label)
        if not self._last:
            thought = thought.rstrip("\n")
        self._add_reasoning(self._take(len(thought)))
        return False

    def _add_reasoning(self, text: str) -> None:
        """A thought after text or a call is left out, since callers get the reasoning first."""
        if not self._has_text and not self._follows_call:
            self._parts.reasoning += text

    def _after_thinking(self) -> bool:
        if self._held in ("", "\n") and not self._last:
            return False
        line_breaks = len(self._held) - len(self._held.lstrip("\n"))
        self._take(min(line_breaks, len(self._thought.gap)))
        return self._enter(self._content)

    def _content(self) -> bool:
        if not self._markers_in_content:
            return self._enter(self._plain_content)
        text, marker = self._before_any(self._markers_in_content)
        if marker in (self._thought.opening, self._thought.closing):
            self._add_text(self._take(len(text)))
            self._take(len(marker))
            # A closing marker that closes nothing is dropped, as other control tokens are.
            return self._enter(self._label if marker == self._thought.opening else self._content)
        if self._form.syntax is None:
            self._add_text(self._take(len(text)))
            return False
        if self._form.constraint and text.strip():
            # Constrained content and calls exclude each other, so a marker in it is only text.
            return self._enter(self._plain_content)
        ends_answer = self._last and not marker
        if not ends_answer or (self._follows_call and not text.strip()):
            text = text.rstrip()
        self._add_text(self._take(len(text)))
        if marker:
            self._searched = self._held.index(marker) + len(marker)
            return self._enter(self._call)
        return False

    def _plain_content(self) -> bool:
        self._add_text(self._take(len(self._held)))
        return False

    def _add_text(self, text: str) -> None:
        if self._follows_call and not self._has_text:
            text = text.lstrip()
        if text:
            self._parts.text += text
            self._has_text = True
            self._follows_call = False

    def _call(self) -> bool:
        """The held text is the white space before a call, its opening marker and the rest."""
        syntax, allowed = self._form.syntax, self._form.calls
        assert syntax and allowed
        start = self._held.index(syntax.opening) + len(syntax.opening)
        end = self._held.find(syntax.closing, self._searched)
        while end >= 0 and syntax.is_inside_value(self._held[start:end]):
            self._searched = end + 1
            end = self._held.find(syntax.closing, self._searched)
        if end < 0 and not self._last:
            self._searched = max(self._searched, len(self._held) - len(syntax.closing))
            return False

        calls = self._parse(self._held[start:end]) if end >= 0 else []
        if not calls:
            # What follows the opening marker is read again, since a good call may begin in it.
            self._add_text(self._take(start))
            return self._enter(self._content)
        self._take(end + len(syntax.closing))
        self._parts.calls += calls if allowed.parallel else calls[:1]
        self._follows_call = True
        self.is_complete = not allowed.parallel
        return self._enter(self._content)

    def _parse(self, body: str) -> list[FunctionCall]:
        """Nothing, if a call is malformed or names a function that may not be called."""
        assert self._form.syntax
        try:
            calls = self._form.syntax.parse(body, self._parameters)
        except (ValueError, RecursionError):
            return []
        return calls if all(call.name in self._parameters for call in calls) else []


def _before_part_of(marker: str, text: str) -> str:
    """The text without the longest end of it that begins the marker."""
    for length in range(min(len(marker) - 1, len(text)), 0, -1):
        if text.endswith(marker[:length]):
            return text[:-length]
    return text
