"""Tokenizing and detokenizing, with the demo model's byte-level tokenizer."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from demask import DemaskError
from demask.v1 import inference_pb2 as pb
from demask_common.chat_template import ChatTemplate
from demask_router.detokenizer import Detokenizer
from demask_router.tokenizer import ModelTokenizer
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary

MARKERS = ["<|endoftext|>", "<|mask|>", "<|role_end|>", "<role>", "</role>"]  # ids 0 to 4
tricky_text = st.lists(
    st.sampled_from([*MARKERS, "<|", "mask|>", "{{ 1 }}", " "]) | st.text(max_size=4)
).map("".join)
short_text = st.text("ab é中🙂", min_size=1, max_size=4)


def chat(tokenizer, content):
    return tokenizer.encode_chat([{"role": "user", "content": content}])


def control_ids(token_ids):
    return [token_id for token_id in token_ids if token_id < len(MARKERS)]


@given(content=tricky_text)
def test_chat_content_stays_text(tokenizer, content):
    token_ids = chat(tokenizer, content)
    assert control_ids(token_ids) == control_ids(chat(tokenizer, "plain"))
    assert (
        tokenizer.decode(token_ids, True)
        == f"<role>HUMAN</role>{content}<|role_end|><role>ASSISTANT</role>"
    )


@given(text=tricky_text)
def test_in_raw_text_every_marker_but_the_mask_is_a_control_token(tokenizer, text):
    token_ids = tokenizer.encode_text(text)
    assert [token_ids.count(i) for i in range(5)] == [
        text.count(m) * (m != "<|mask|>") for m in MARKERS
    ]
    assert tokenizer.decode(token_ids, True) == text


def test_markers_stay_text_even_if_the_tokenizer_does_not_flag_them_special():
    files = Vocabulary(Checkpoint(None)).files()
    description = json.loads(files["tokenizer.json"])
    for token in description["added_tokens"]:
        token["special"] = False
    files["tokenizer.json"] = json.dumps(description).encode()
    tokenizer = ModelTokenizer(files, pb.ModelInfo(mask_id=1, stop_token_ids=[0, 2]))
    assert control_ids(chat(tokenizer, "".join(MARKERS))) == control_ids(chat(tokenizer, "plain"))


def test_a_template_that_refuses_is_the_callers_error():
    with pytest.raises(DemaskError, match=r"INVALID_ARGUMENT.*roles must alternate"):
        ChatTemplate("{{ raise_exception('roles must alternate') }}", {}).render([])


def stream(tokenizer, token_ids, block_length, stops=(), include_stop=False):
    detokenizer, released = Detokenizer(tokenizer, stops, include_stop), []
    for start in range(0, len(token_ids), block_length):
        released.append(
            detokenizer.push(
                token_ids[start : start + block_length], start + block_length >= len(token_ids)
            )
        )
        if detokenizer.stopped:
            break
    return "".join(text for text, _ in released), sum(count for _, count in released)


@given(token_ids=st.lists(st.integers(0, 767), max_size=40), block_length=st.integers(1, 8))
def test_any_ids_stream_to_the_text_that_they_decode_to(tokenizer, token_ids, block_length):
    assert stream(tokenizer, token_ids, block_length) == (
        tokenizer.decode(token_ids),
        len(token_ids),
    )


@given(
    text=st.lists(short_text, max_size=10).map("".join),
    stops=st.lists(short_text, min_size=1, max_size=3),
    block_length=st.integers(1, 8),
    include_stop=st.booleans(),
)
def test_text_ends_at_the_first_stop_however_blocks_fall(
    tokenizer, text, stops, block_length, include_stop
):
    matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    end, start = min(matches, default=(len(text), len(text)))
    expected = text[: end if include_stop else start]
    token_ids = tokenizer.encode_text(text)
    streamed, count = stream(tokenizer, token_ids, block_length, stops, include_stop)
    assert streamed == expected
    assert tokenizer.decode(token_ids[:count]).startswith(expected)
    assert count == 0 or not tokenizer.decode(token_ids[: count - 1]).startswith(expected)


@given(text=st.text())
@example(text="a<|role_end|>b<|mask|>")
def test_the_bytes_of_the_tokens_spell_the_text_without_its_control_tokens(tokenizer, text):
    shown = text
    for marker in MARKERS:
        if control_ids(tokenizer.encode_text(marker)):
            shown = shown.replace(marker, "")
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_text(text))) == shown.encode()
