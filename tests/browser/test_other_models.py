"""The playground on each loop. The tiny checkpoints get a tokenizer, and no chat template."""

from dataclasses import asdict

import pytest
from playwright.sync_api import expect

from demask_common.checks import settings_of
from tests.browser.page import replayed, text_of
from tests.support.checkpoints import copy_checkpoint, reference_flags
from tests.support.grammars import small_vocabulary
from tests.support.servers import Stack

PROMPT = "Sort 5, 3, 9, 1"


def serve(family, folder):
    checkpoint = copy_checkpoint(family, folder)
    small_vocabulary().backend.save(str(checkpoint / "tokenizer.json"))
    return Stack(router_flags={"http_port": 0}, **reference_flags(family, model=checkpoint))


def test_only_the_settings_that_a_rule_reads_are_offered(playground):
    expect(playground.setting("threshold")).to_be_visible()
    assert not {"steps", "edit_threshold", "t_max", "loop"} & set(playground.settings_offered())
    playground.setting("threshold").fill("0.5")
    playground.setting("rule").select_option("fixed")
    assert playground.settings_offered()[:2] == ["rule", "steps"]
    assert "threshold" not in playground.settings_offered()
    playground.send(PROMPT)  # The server would refuse the threshold that was typed.
    assert text_of(playground.finished()) == "1, 3, 5, 9"


@pytest.mark.parametrize("family", ["llada", "nemotron", "dream", "fast_dllm", "gemma"])
def test_the_server_takes_every_setting_that_is_offered(visit, family, tmp_path):
    with serve(family, tmp_path) as stack:
        playground = visit(stack.router, reduced_motion="reduce")
        playground.setting("max_tokens").fill("16")
        playground.setting("temperature").fill("0")
        playground.send(PROMPT)
        assert (
            text_of(playground.finished())
            == stack.client.generate(PROMPT, max_tokens=16, temperature=0).text
        )

        info = stack.client.model_info()
        for loop in [each.name for each in info.loops] or [None]:
            if loop:
                playground.setting("loop").select_option(loop)
            names = set(playground.settings_offered()) - {"max_tokens"}
            defaults = asdict(settings_of(info.defaults))
            shown = {name: defaults[name] for name in names} | {"loop": loop}
            assert names and stack.client.generate(PROMPT, max_tokens=1, **shown).finish_reason


def test_edits_and_masks_that_return_are_marked(visit, tmp_path):
    with serve("llada2_2", tmp_path) as stack:
        playground = visit(stack.router, reduced_motion="reduce")
        playground.setting("rule").select_option("indel")
        for name, value in {"steps": "6", "max_post_edit_steps": "3", "max_tokens": "64"}.items():
            playground.setting(name).fill(value)
        playground.send(PROMPT)
        answer = playground.finished()
        assert any(replayed(answer, ".edited")) and any(replayed(answer, ".returned"))
