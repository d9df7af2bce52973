"""What the demo model answers, and a copy of it that seems to think.

The copy's weights are untouched. Where it works out a sum, its tokenizer reads thinking.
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
RESULT, AFTER_RESULT = "saved to file", "Done:\nsaved to file"  # of SAVE, and the answer to it
SORT, SORTED = "Sort 42, 7, 93, 15", "7, 15, 42, 93"
SUM, THOUGHT, AFTER_THOUGHT = "What is 17 + 8?", "Step 1: 17 + 8 = 25", "The answer is 25."

SPELLINGS = {"Step": "<think>Step", "The": "</think>\n\nThe"}
# The first line is for the router, which tells from a template that its model thinks. Without
# tools the model knows only chats of one turn, so it then sees the last message alone.
TEMPLATE = """\
{%- if false %}{{ enable_thinking }} <think></think>{% endif -%}
{%- set messages = messages if tools else messages[-1:] -%}
"""


def agent_checkpoint(parent):
    folder = shutil.copytree(DEMO_MODEL, parent / "agent")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    byte_level = ByteLevel(add_prefix_space=False, use_regex=False)
    for old, new in SPELLINGS.items():
        [(spelled, _)] = byte_level.pre_tokenize_str(new)
        # The old spelling moves to an id that the model has never used.
        vocabulary[spelled], vocabulary[old] = vocabulary[old], len(vocabulary)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = TEMPLATE + config["chat_template"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
