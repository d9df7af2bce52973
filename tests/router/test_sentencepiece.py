"""Answers under a tokenizer that drops a text's first space and falls back to bytes."""

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from demask.v1 import inference_pb2 as pb
from demask_router.detokenizer import Detokenizer
from demask_router.tokenizer import ModelTokenizer

BYTES = [f"<0x{byte:02X}>" for byte in sorted(set("\n é中".encode()))]
PIECES = ["<s>", "▁", "▁▁", "▁a", "b", "▁é", *BYTES]
token_lists = st.lists(st.integers(0, len(PIECES) - 1), max_size=12)


def ids(spellings):
    return [PIECES.index(spelling) for spelling in spellings.split()]


@pytest.fixture(scope="module", params=["strip", "metaspace"])
def sentencepiece(request):
    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.add_special_tokens(["<s>"])
    joining = [decoders.ByteFallback(), decoders.Fuse()]
    if request.param == "strip":
        steps = [decoders.Replace("▁", " "), *joining, decoders.Strip(" ", left=1)]
    else:
        steps = [decoders.Metaspace(), *joining]
    backend.decoder = decoders.Sequence(steps)
    files = {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": b'{"chat_template": null}',
    }
    return ModelTokenizer(files, pb.ModelInfo())


def streamed(tokenizer, prompt, answer):
    detokenizer = Detokenizer(tokenizer, [], False, prompt)
    pieces = [detokenizer.push([token_id])[0] for token_id in answer]
    return "".join(pieces) + detokenizer.push([], last=True)[0]


def check_continuation(tokenizer, prompt, answer):
    text = streamed(tokenizer, prompt, answer)
    before, whole = tokenizer.decode(prompt), tokenizer.decode(prompt + answer)
    assume(whole.startswith(before))  # or the answer has changed the prompt's last character
    assert before + text == whole


@settings(max_examples=500)
@given(prompt=token_lists, answer=token_lists)
@example(prompt=ids("b"), answer=ids("<0xC3> <0xA9> <0xE4> ▁a"))
@example(prompt=ids("b <s> <s> <s> <s> <s>"), answer=ids("▁a"))
def test_the_answer_continues_the_prompt(sentencepiece, prompt, answer):
    check_continuation(sentencepiece, prompt, answer)


@given(prompt=st.lists(st.integers(0, 767)), answer=st.lists(st.integers(0, 767)))
def test_a_byte_level_answer_continues_the_prompt(tokenizer, prompt, answer):
    check_continuation(tokenizer, prompt, answer)


@given(answer=token_lists)
def test_the_tokens_own_texts_add_up_to_the_answer(sentencepiece, answer):
    text = streamed(sentencepiece, ids("b"), answer)
    assume("\ufffd" not in text)
    assert b"".join(map(sentencepiece.token_bytes, answer)) == text.encode()


@pytest.mark.parametrize(("include_stop", "expected"), [(False, ("é", 2)), (True, ("é\n", 3))])
def test_a_stop_inside_a_run_of_bytes_cuts_the_tokens_too(sentencepiece, include_stop, expected):
    detokenizer = Detokenizer(sentencepiece, ["\n"], include_stop, ids("b"))
    assert detokenizer.push(ids("<0xC3> <0xA9> <0x0A> ▁a")) == expected
