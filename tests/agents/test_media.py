"""No model here reads images or audio, even if its chat template has a place for them."""

import openai
import pytest

from tests.support.servers import user

PICTURE = "data:image/png;base64,AAAA"
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": PICTURE}}
RESPONSE_IMAGE = {"type": "input_image", "image_url": PICTURE}
SOURCE = {"type": "base64", "media_type": "image/png", "data": "AAAA"}
MESSAGE_IMAGE = {"type": "image", "source": SOURCE}
MESSAGE_SORT = {"type": "tool_result", "tool_use_id": "a", "content": [MESSAGE_IMAGE]}
RESPONSE_SORT = {"type": "function_call_output", "call_id": "a", "output": [RESPONSE_IMAGE]}


@pytest.mark.parametrize(
    ("path", "field", "turns", "place"),
    [
        ("chat/completions", "messages", user([CHAT_IMAGE]), "content[0]"),
        ("chat/completions", "messages", user([AUDIO]), "content[0]"),
        ("chat/completions", "messages", user([AUDIO | {"text": "Hi"}]), "content[0]"),
        ("chat/completions", "messages", [{"role": "tool", "content": [CHAT_IMAGE]}], "content[0]"),
        ("responses", "input", user([RESPONSE_IMAGE]), "content[0]"),
        ("responses", "input", user([AUDIO]), "content[0]"),
        ("responses", "input", [RESPONSE_SORT], "output[0]"),
        ("messages", "messages", user([MESSAGE_IMAGE]), "content[0]"),
        ("messages", "messages", user([AUDIO]), "content[0]"),
        ("messages", "messages", user([MESSAGE_SORT]), "content[0].content[0]"),
    ],
)
def test_an_image_or_audio_is_refused_by_its_place_and_type(api, path, field, turns, place):
    with pytest.raises(openai.BadRequestError) as raised:
        api.post(f"/{path}", body={field: turns}, cast_to=object)
    assert raised.value.body["message"].startswith(f"{field}[0].{place}.type ")
