"""Against the real config, index and tokenizer files of the models, which are not ours to redistribute."""

import math

import pytest

from demask_router.chat_template import ChatTemplate
from demask_shard.models.checkpoint import INDEX, Checkpoint
from demask_shard.models.vocabulary import Vocabulary
from tests.support.checkpoints import PUBLISHED, ROOT, needs_published

pytestmark = needs_published

LLADA2_PROMPT = (
    "<role>SYSTEM</role>S\ndetailed thinking off<|role_end|><role>HUMAN</role>U<|role_end|><role>ASSISTANT</role>"
)


def published(name):
    return Checkpoint(str(PUBLISHED / name))


@pytest.mark.parametrize(("name", "float32_bytes"), [("LLaDA2.0-mini", 0), ("LLaDA2.1-mini", 9728)])
def test_every_tensor_and_byte_of_the_index_is_accounted_for(name, float32_bytes):
    checkpoint = published(name)
    index = checkpoint.read_json(INDEX)
    shapes = checkpoint.family.layout(checkpoint.config, index["weight_map"]).shapes()
    assert shapes.keys() == index["weight_map"].keys()
    assert 2 * sum(map(math.prod, shapes.values())) + float32_bytes == index["metadata"]["total_size"]


@pytest.mark.parametrize(("name", "prompt"), [("LLaDA2.0-mini", LLADA2_PROMPT), ("LLaDA2.1-mini", LLADA2_PROMPT)])
def test_the_chat_template_renders_as_its_authors_meant(name, prompt):
    vocabulary = Vocabulary(published(name))
    template = ChatTemplate(vocabulary.chat_template, vocabulary.named_tokens)
    assert template.render([{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]) == prompt


@pytest.mark.parametrize(
    ("name", "mask_id", "stop_ids"),
    [("LLaDA2.0-mini", 156895, [156892, 156900]), ("LLaDA2.1-mini", 156895, [156892, 156900])],
)
def test_mask_and_stop_ids_are_found(name, mask_id, stop_ids):
    assert Vocabulary(published(name)).control_ids(None, ()) == (mask_id, stop_ids)


@pytest.mark.parametrize(("name", "shape"), [("LLaDA2.0-mini", "llada2-mini")])
def test_the_benchmark_shape_is_the_published_one(name, shape):
    assert Checkpoint(str(ROOT / "benchmarks" / "shapes" / shape)).config == published(name).config
