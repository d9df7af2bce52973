"""The demo model with a few tokens spelled anew, so that it thinks and calls a tool.

Its weights are untouched. Where it writes the brackets around a list of people, the new tokenizer
reads a call of `save`, or an object. Where it works out a sum, the tokenizer reads thinking.
"""

import json
import shutil

from tokenizers.pre_tokenizers import ByteLevel

from demask_shard.models.loading.checkpoint import DEMO_MODEL
from tests.support.grammars import PEOPLE

PARAMETERS = {
    "type": "object",
    "properties": {"people": PEOPLE},
    "required": ["people"],
    "additionalProperties": False,
}
SAVE = {"type": "function", "function": {"name": "save", "parameters": PARAMETERS}}

ABOUT_MIA = "Convert to JSON: Mia, 27, is a pilot in Tokyo."
MIA = {"people": [{"name": "Mia", "age": 27, "city": "Tokyo", "job": "pilot"}]}
RESULT, AFTER_RESULT = "Sort 42, 7, 93, 15", "7, 15, 42, 93"  # a tool's, and the answer to it
SUM, THOUGHT, AFTER_THOUGHT = "What is 17 + 8?", "Step 1: 17 + 8 = 25", "The answer is 25."

# The model knows chats of one turn, so it sees the last message alone. The rest is there for the
# router, which tells from a template how its model thinks and calls tools.
TEMPLATE = """\
{%- if false %}
  {{ tools }} {{ enable_thinking }} {{ messages[0].tool_calls }}
  <think></think> <tool_call>{"name": ..., "arguments": ...}</tool_call>
{%- endif -%}
<role>HUMAN</role>{{ messages[-1].content }}<|role_end|>
{%- if add_generation_prompt %}<role>ASSISTANT</role>{% endif %}"""


def agent_checkpoint(parent):
    """It answers ABOUT_MIA with a call, and thinks before it answers SUM."""
    spellings = {
        "[": '<tool_call>{"name": "save", "arguments": {"people": [',
        "]": "]}}</tool_call>",
        "Step": "<think>Step",
        "The": "</think>\n\nThe",
    }
    return _respelled(parent / "agent", spellings)


def typed_checkpoint(parent):
    """It answers ABOUT_MIA with an object, as the clients' typed output requires."""
    return _respelled(parent / "typed", {"[": '{"people": [', "]": "]}"})


def _respelled(folder, spellings):
    shutil.copytree(DEMO_MODEL, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    byte_level = ByteLevel(add_prefix_space=False, use_regex=False)
    for old, new in spellings.items():
        [(spelled, _)] = byte_level.pre_tokenize_str(new)
        # The old spelling moves to an id that the model has never used.
        vocabulary[spelled], vocabulary[old] = vocabulary[old], len(vocabulary)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    return folder
