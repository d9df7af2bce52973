"""Constraints on an answer, as grammars in llguidance's form of Lark."""
