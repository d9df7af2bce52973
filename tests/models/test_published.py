"""Against the real config, index and tokenizer files of the models.

Those files are not ours to redistribute.
"""

import json
import math
import shutil

import pytest
from tokenizers import Tokenizer

from demask_common.chat_template import ChatTemplate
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
GEMMA_PROMPT = "<bos><|turn>system\nS<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\n"
TOKENIZERS = {  # the prompt, the mask id and the stop ids
    "LLaDA2.0-mini": (LLADA2_PROMPT, 156895, [156892, 156900]),
    "LLaDA2.1-mini": (LLADA2_PROMPT, 156895, [156892, 156900]),
    "LLaDA-8B-Instruct": (LLADA_PROMPT, 126336, [126081, 126348]),
    "LLaDA-1.5": (LLADA_PROMPT, 126336, [126081, 126348]),
    "SDAR-1.7B-Chat": (SDAR_PROMPT, 151669, [151643, 151645]),
    "SDAR-30B-A3B-Chat": (SDAR_PROMPT, 151669, [151643, 151645]),
    "Dream-v0-Instruct-7B": (SDAR_PROMPT, 151666, [151643, 151645]),
    "DiffusionGemma": (GEMMA_PROMPT, None, [1, 50, 106]),
}


def published(name):
    return Checkpoint(str(PUBLISHED / name))


def test_diffusiongemmas_index_holds_the_text_path_and_a_vision_tower():
    checkpoint = published("DiffusionGemma")
    names = checkpoint.read_json(INDEX)["weight_map"].keys()
    layout = checkpoint.family.layout(checkpoint.config, names)
    vision = {name for name in names if name.startswith(layout.skipped)}
    assert (layout.shapes().keys(), len(vision)) == (names - vision, 356)
    assert round(2 * sum(map(math.prod, layout.shapes().values())) / 1e9, 1) == 50.5


def test_dreams_tokenizer_is_built_without_its_own_code(tmp_path):
    folder = shutil.copytree(
        PUBLISHED / "Dream-v0-Instruct-7B", tmp_path / "dream", copy_function=shutil.copyfile
    )
    folder.chmod(0o755)
    for name in ("vocab.json", "merges.txt"):  # Both models have Qwen2's.
        shutil.copyfile(PUBLISHED / "SDAR-1.7B-Chat" / name, folder / name)
    files = Vocabulary(Checkpoint(str(folder))).files()
    tokenizer = Tokenizer.from_str(files["tokenizer.json"].decode())
    text = "<|im_start|>Hello world 12<|mask|>"
    assert tokenizer.encode(text).ids == [151644, 9707, 1879, 220, 16, 17, 151666]


@pytest.mark.parametrize(
    "name", sorted({path.parent.name for path in PUBLISHED.glob(f"*/{INDEX}")} - {"DiffusionGemma"})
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


@pytest.mark.slow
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
    ("name", "shape"),
    [
        ("LLaDA2.0-mini", "llada2-mini"),
        ("LLaDA-8B-Instruct", "llada-8b"),
        ("DiffusionGemma", "diffusiongemma"),
        ("Nemotron-Labs-Diffusion-14B", "nemotron-14b"),
        ("Dream-v0-Instruct-7B", "dream-7b"),
        ("SDAR-30B-A3B-Chat", "sdar-30b-a3b"),
    ],
)
def test_the_benchmark_shape_is_the_published_one(name, shape):
    assert Checkpoint(str(ROOT / "benchmarks" / "shapes" / shape)).config == published(name).config
