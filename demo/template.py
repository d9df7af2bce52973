"""The demo model's chat template, and the text that it renders for training."""

import json
from typing import Any

import jinja2

CALL_MARKERS = ("<tool_call>", "</tool_call>")

# A tool takes one line, without its parameters' types, because the model's context is short.
CHAT_TEMPLATE = """\
{%- if tools -%}
  <role>TOOLS</role>
  {%- for tool in tools -%}
    {%- set parameters = (tool.function.parameters or {}).get('properties') or {} -%}
    {{ tool.function.name }}({{ parameters | join(',') }}) {{ tool.function.description or '' }}
    {{- '\\n' -}}
  {%- endfor -%}
  <|role_end|>
{%- endif -%}
{%- for message in messages -%}
  <role>{{ 'HUMAN' if message.role == 'user' else message.role | upper }}</role>
  {{- message.content -}}
  {%- for call in message.tool_calls or [] -%}
    <tool_call>
    {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson -}}
    </tool_call>
  {%- endfor -%}
  <|role_end|>
{%- endfor -%}
{%- if add_generation_prompt %}<role>ASSISTANT</role>{% endif %}"""


def _to_json(value: Any) -> str:
    """Chat templates get plain JSON, where Jinja's own filter would sort keys and escape HTML."""
    return json.dumps(value, ensure_ascii=False)


_environment = jinja2.Environment()
_environment.filters["tojson"] = _to_json
_template = _environment.from_string(CHAT_TEMPLATE)


def render_prompt(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
    return _template.render(messages=messages, tools=tools, add_generation_prompt=True)


def render_calls(calls: list[dict[str, Any]]) -> str:
    """What the model writes to make these calls."""
    opening, closing = CALL_MARKERS
    return "".join(opening + _to_json(call) + closing for call in calls)
