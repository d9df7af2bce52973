"""Against the real config, index and tokenizer files of the models.

Those files are not ours to redistribute.
"""

import json
import math
import shutil

import pytest

from demask_common.chat_template import ChatTemplate
from demask_common.errors import StartupError
from demask_shard.models.loading.checkpoint import DEMO_MODEL, INDEX, Checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary
from tests.support.checkpoints import PUBLISHED, ROOT, needs_published
from tests.support.servers import Stack, user

pytestmark = needs_published

LLADA2_PROMPT = (
    "<role>SYSTEM</role>S\ndetailed thinking off<|role_end|>"
    "<role>HUMAN</role>U<|role_end|><role>ASSISTANT</role>"
)
LLADA_PROMPT = (
    "<|startoftext|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|><|start_header_id|>user<|end_header_id|>"
    "\n\nU<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
)
SDAR_PROMPT = (
    "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"
)
TOKENIZERS = {  # the prompt, the mask id and the stop ids
    "LLaDA2.0-mini": (LLADA2_PROMPT, 156895, [156892, 156900]),
    "LLaDA2.1-mini": (LLADA2_PROMPT, 156895, [156892, 156900]),
    "LLaDA-8B-Instruct": (LLADA_PROMPT, 126336, [126081, 126348]),
    "LLaDA-1.5": (LLADA_PROMPT, 126336, [126081, 126348]),
    "SDAR-1.7B-Chat": (SDAR_PROMPT, 151669, [151643, 151645]),
}
UNSUPPORTED = {"DiffusionGemma": "diffusion_gemma", "Dream-v0-Instruct-7B": "Dream"}


def published(name):
    return Checkpoint(str(PUBLISHED / name))


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_a_family_that_does_not_run_is_refused_by_name(name):
    with pytest.raises(StartupError, match=f"model_type '{UNSUPPORTED[name]}'"):
        published(name)


@pytest.mark.parametrize(
    "name", sorted({path.parent.name for path in PUBLISHED.glob(f"*/{INDEX}")} - {*UNSUPPORTED})
)
def test_every_tensor_and_byte_of_the_index_is_accounted_for(name):
    # LLaDA2.1-mini stores its expert biases wider.
    float32_bytes = 19 * 256 * 2 if name == "LLaDA2.1-mini" else 0
    checkpoint = published(name)
    index = checkpoint.read_json(INDEX)
    shapes = checkpoint.family.layout(checkpoint.config, index["weight_map"]).shapes()
    assert shapes.keys() == index["weight_map"].keys()
    assert (
        2 * sum(map(math.prod, shapes.values())) + float32_bytes == index["metadata"]["total_size"]
    )


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_chat_template_renders_as_its_authors_meant(name):
    prompt, _, _ = TOKENIZERS[name]
    vocabulary = Vocabulary(published(name))
    template = ChatTemplate(vocabulary.chat_template, vocabulary.named_tokens)
    assert (
        template.render([{"role": "system", "content": "S"}, {"role": "user", "content": "U"}])
        == prompt
    )


@pytest.mark.parametrize("name", TOKENIZERS)
def test_mask_and_stop_ids_are_found(name):
    assert Vocabulary(published(name)).control_ids(None, ()) == TOKENIZERS[name][1:]


@pytest.mark.parametrize("name", ["LLaDA2.0-mini", "LLaDA2.1-mini"])
def test_llada2s_spellings_are_looked_up_in_whatever_tokenizer_comes_with_it(name, tmp_path):
    folder = shutil.copytree(PUBLISHED / name, tmp_path / name, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    shutil.copy(DEMO_MODEL / "tokenizer.json", folder)
    vocabulary = Vocabulary(Checkpoint(str(folder)))
    assert (vocabulary.named_tokens["mask_token"], vocabulary.named_tokens["eos_token"]) == (
        "<|mask|>",
        "<|endoftext|>",
    )
    assert vocabulary.control_ids(None, ()) == (1, [0, 2])


def test_sdars_tokenizer_reaches_a_router_and_works_there(tmp_path):
    folder = shutil.copytree(
        PUBLISHED / "SDAR-1.7B-Chat", tmp_path / "sdar", copy_function=shutil.copyfile
    )
    config = json.loads((folder / "config.json").read_text())
    tiny = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config | tiny))
    with Stack(model=folder, load_format="random") as stack:
        client, text = stack.client, "Hello world, 你好 🙂 <|MASK|><|im_end|>"
        assert client.tokenize("<|im_start|>Hello world") == [151644, 9707, 1879]
        token_ids = client.tokenize(user(text))
        assert [token_id for token_id in token_ids if token_id >= 151643] == [
            151644,
            151645,
            151644,
        ]
        assert text in client.detokenize(token_ids)
        # The ids are the mask, and one past the tokenizer's end.
        assert client.detokenize([151669, 151935]) == ""
        reply = client.generate(user(text), max_tokens=6)
        assert reply.text == client.detokenize(reply.token_ids) != ""
        assert client.model_info().defaults.block_length == 4


@pytest.mark.parametrize(
    ("name", "shape"), [("LLaDA2.0-mini", "llada2-mini"), ("LLaDA-8B-Instruct", "llada-8b")]
)
def test_the_benchmark_shape_is_the_published_one(name, shape):
    assert Checkpoint(str(ROOT / "benchmarks" / "shapes" / shape)).config == published(name).config
