"""The ways in which models write tool calls. To add one, subclass Syntax and list it here."""

from demask_router.structure.syntaxes.gemma_calls import GemmaCalls
from demask_router.structure.syntaxes.json_calls import JsonCalls
from demask_router.structure.syntaxes.sections import Sections
from demask_router.structure.syntaxes.syntax import Syntax
from demask_router.structure.syntaxes.xml_calls import XmlCalls

__all__ = ["Syntax", "syntax_of"]

# The more specific of two comes first.
SYNTAXES = (GemmaCalls(), Sections(), XmlCalls(), JsonCalls())


def syntax_of(template_text: str) -> Syntax | None:
    for syntax in SYNTAXES:
        if all(sign in template_text for sign in syntax.signs):
            return syntax
    return None
