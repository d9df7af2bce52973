"""The playground in headless Chromium, on the demo model."""

import json
import os
import subprocess
import sys
from datetime import datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.browser.page import replayed, text_of
from tests.support.servers import Server, free_port, user, wait_until

SUM = "What is 17 + 8 - 5 + 19 - 12 + 20 + 6 - 14?"
SORT, SORTED = "Sort 5, 3, 9, 1", "1, 3, 5, 9"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;</b>"


def begin_a_long_answer(playground):
    playground.setting("rule").select_option("fixed")
    playground.setting("max_tokens").fill("1900")
    playground.page.get_by_text("More settings").first.click()
    playground.setting("min_tokens").fill("1900")
    playground.send(SORT)
    expect(playground.answers.first.locator(".masked").first).to_be_visible()


def test_an_answer_is_unmasked_in_slow_motion_and_can_be_replayed(visit, router, demo):
    expected = demo.client.generate(user(SUM))
    playground = visit(router)
    playground.press("Arithmetic")
    expect(playground.answers.first.locator(".masked").first).to_be_visible()
    answer = playground.finished()
    assert text_of(answer) == expected.text
    tokens, steps = expected.usage.completion_tokens, expected.stats.steps
    figures = f"{tokens} tokens · {steps} steps · {tokens / steps:.1f} tokens per step"
    expect(answer.locator(".figures")).to_contain_text(figures)

    masks = replayed(answer, ".masked")
    assert masks[0] and masks[-1] == 0 and any(0 < count < 32 for count in masks[1:])
    expect(answer.locator(".step")).to_have_text(f"Step {steps} of {steps}")
    playground.press("Replay")
    expect(answer.locator(".masked").first).to_be_visible()
    assert text_of(playground.finished()) == expected.text


def test_tokens_are_coloured_by_their_step_or_confidence(playground, demo):
    expected = demo.client.generate(user(SUM), logprobs=True)
    playground.send(SUM)
    tokens = playground.finished().locator(".token")
    titles = tokens.evaluate_all("all => all.map(each => each.title)")
    assert [int(title.split()[3][:-1]) - 1 for title in titles] == expected.fixed_at

    def colours(way):
        playground.field("Colour by").select_option(way)
        return tokens.evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)")

    assert len(set(colours("nothing"))) == 1
    assert len(set(colours("step"))) == len(set(expected.fixed_at))
    assert len(set(colours("confidence"))) > 1 and colours("confidence") != colours("step")


def test_two_settings_run_side_by_side(playground, demo):
    playground.field("Compare two settings").check()
    playground.setting("rule", "a").select_option("fixed")
    playground.setting("steps", "a").fill("16")
    playground.setting("threshold", "b").fill("0.3")
    playground.send(SUM)
    for index, options in enumerate([{"rule": "fixed", "steps": 16}, {"threshold": 0.3}]):
        expected, answer = demo.client.generate(user(SUM), **options), playground.finished(index)
        assert text_of(answer) == expected.text
        expect(answer.locator(".figures")).to_contain_text(f" {expected.stats.steps} steps")
    expect(answer.get_by_role("heading")).to_have_text("B: rule threshold, threshold 0.3")
    left, right = (each.bounding_box() for each in playground.answers.all())
    assert left["y"] == right["y"] and left["x"] < right["x"]


def test_a_schema_is_followed_and_a_bad_one_is_explained(playground):
    playground.press("A schema")
    assert json.loads(text_of(playground.finished())) == {"name": "Mia", "age": 27}
    playground.field("JSON schema").fill("{")
    playground.press("Send")
    expect(playground.page.locator("#mistake")).to_contain_text("The schema is not JSON")
    playground.field("JSON schema").fill('{"type": "person"}')
    playground.press("Send")
    expect(playground.finished(1).get_by_role("alert")).to_contain_text("person")


def test_a_tools_results_go_back_to_the_model(playground):
    playground.press("A tool")
    playground.field('weather({"city": "Oslo"})').fill("rainy")
    playground.field('weather({"city": "Lima"})').fill("sunny")
    playground.press("Send results")
    assert text_of(playground.finished(1)).split() == [
        "Weather",
        "in",
        "Oslo:",
        "rainy",
        "Weather",
        "in",
        "Lima:",
        "sunny",
    ]


def test_holes_are_filled_and_replayed(playground):
    playground.press("Two holes")
    answer = playground.finished()
    assert text_of(answer) == '[\n  {"name": "Mia", "age": 27, "city": "Tokyo", "job": "pilot"}\n]'
    masks = replayed(answer, ".masked")
    assert masks[0] >= 2 and masks[-1] == 0


def test_earlier_turns_are_sent_when_asked(playground):
    playground.field("Send earlier turns").check()
    playground.send(SORT)
    playground.finished()
    with playground.page.expect_request("**/completions") as sent:
        playground.send("Again")
    assert [each["content"] for each in sent.value.post_data_json["messages"]] == [
        SORT,
        SORTED,
        "Again",
    ]


def test_markup_in_a_message_and_an_answer_stays_text(playground):
    playground.field("Schema").first.check()
    playground.field("JSON schema").fill(json.dumps({"const": MARKUP}))
    playground.send(MARKUP)
    assert json.loads(text_of(playground.finished())) == MARKUP
    expect(playground.page.locator(".asked")).to_have_text(MARKUP)
    assert playground.page.locator("#turns :is(img, script, b)").count() == 0


def test_a_key_is_asked_for_and_a_wrong_one_is_named(visit, demo):
    with Server("router", shard=demo.shard.address, http_port=0, api_key="sk-1") as router:
        playground = visit(router)
        notice, key = playground.page.locator("#connection"), playground.field("API key")
        expect(notice).to_contain_text("This server needs an API key.")
        expect(key).to_be_focused()
        for typed, said in [
            ("sk-2", "The API key is wrong. Type it in, and press Enter."),
            ("sk-1", ""),
        ]:
            key.fill(typed)
            key.press("Enter")
            expect(notice).to_have_text(said)
        playground.send(SORT)
        assert text_of(playground.finished()) == SORTED
        playground.press("Copy as curl")
        code = playground.field("Code").input_value()
        assert "$DEMASK_API_KEY" in code and "sk-1" not in code


def test_stopping_cancels_the_work_and_keeps_what_has_arrived(playground, demo):
    begin_a_long_answer(playground)
    playground.page.keyboard.press("Escape")
    answer = playground.finished()
    expect(answer.locator(".figures")).to_have_text("Stopped")
    assert answer.locator(".token").count()
    demo.shard.wait_idle()


def test_stop_also_ends_the_slow_motion_of_a_finished_request(visit, router):
    playground = visit(router)
    playground.page.clock.install()
    playground.page.clock.pause_at(datetime.now() + timedelta(hours=1))
    playground.send(SORT)
    answer = playground.answers.first
    expect(answer.locator(".figures")).to_contain_text("per step")
    assert text_of(answer) == ""
    playground.press("Stop")
    playground.page.clock.run_for(1)
    assert text_of(playground.finished()) == SORTED


def test_a_server_that_goes_away_is_reported_and_can_come_back(visit, demo):
    flags = {"shard": demo.shard.address, "http_port": free_port()}
    with Server("router", **flags) as router:
        playground = visit(router, reduced_motion="reduce")
        begin_a_long_answer(playground)
        router.process.kill()
        expect(playground.finished().get_by_role("alert")).to_contain_text("connection broke")
    for name in ("min_tokens", "max_tokens"):
        playground.setting(name).fill("")
    playground.send(SORT)
    expect(playground.finished(1).get_by_role("alert")).to_contain_text("cannot be reached")
    with Server("router", **flags) as router:
        wait_until(lambda: router.address)
        playground.send(SORT)
        assert text_of(playground.finished(2)) == SORTED


@pytest.mark.parametrize(("language", "program"), [("curl", "sh"), ("Python", sys.executable)])
def test_copied_requests_run_and_give_the_same_answers(playground, language, program):
    def run_the_copy():
        playground.press(f"Copy as {language}")
        code = playground.field("Code").input_value()
        playground.page.keyboard.press("Escape")
        return subprocess.check_output(
            [program, "-c", code], env=os.environ | {"no_proxy": "*"}, text=True
        )

    playground.press("Two holes")
    playground.finished()
    assert "Tokyo" in run_the_copy()
    playground.field("Schema").first.check()
    playground.field("JSON schema").fill('{"const": "$HOME `id`", "additionalProperties": false}')
    playground.setting("threshold").fill("0.7")
    playground.send('It\'s \\ "é" 😀\nand a line')
    playground.finished(1)
    assert "$HOME `id`" in run_the_copy()


def test_it_works_by_keyboard_alone(playground):
    keyboard = playground.page.keyboard

    def tab_to(target, key="Tab"):
        for _ in range(40):
            keyboard.press(key)
            if target.evaluate("target => target === document.activeElement"):
                return
        pytest.fail("the keyboard does not reach it")

    expect(playground.setting("rule")).to_be_visible()
    tab_to(playground.field("Message"))
    keyboard.type(SORT + "\n")
    answer = playground.finished()
    tab_to(answer.get_by_role("slider"), "Shift+Tab")
    keyboard.press("Home")
    expect(answer.locator(".step")).to_contain_text("Step 0 of")
    tab_to(playground.setting("threshold"))


def test_a_dark_phone_needs_no_sideways_scrolling(visit, router):
    phone = {"viewport": {"width": 320, "height": 640}, "is_mobile": True, "has_touch": True}
    playground = visit(router, color_scheme="dark", reduced_motion="reduce", **phone)
    playground.field("Compare two settings").check()
    playground.press("A tool")
    playground.finished(1)
    page = playground.page
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert max(json.loads("[" + background[4:-1] + "]")) < 64
