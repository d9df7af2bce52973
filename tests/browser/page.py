"""The playground, by what a user sees of it."""

import re

from playwright.sync_api import expect

FINISHED = re.compile(r"\d s|Failed|Stopped")


class Playground:
    def __init__(self, page, router):
        self.page, self.faults = page, []
        url = router.http_url.removesuffix("v1")
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("dialog", lambda dialog: self.faults.append(dialog.message))
        page.on("request", lambda each: each.url.startswith(url) or self.faults.append(each.url))
        page.on("console", self._note_violation)
        page.goto(url)
        self.answers = page.locator(".answer")

    def _note_violation(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def field(self, label):
        return self.page.get_by_label(label)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).last.click()

    def setting(self, name, side="a"):
        return self.page.locator(f"#settings-{side} [name={name}]")

    def settings_offered(self):
        return self.page.locator("#settings-a code").all_text_contents()

    def send(self, message):
        self.field("Message").fill(message)
        self.press("Send")

    def finished(self, index=0):
        """Returns that answer, once its last frame is in sight."""
        answer = self.answers.nth(index)
        expect(answer.locator(".figures")).to_have_text(FINISHED)
        expect(answer.locator(".play")).to_have_text("Replay")
        return answer


def text_of(answer):
    return answer.locator(".tokens").text_content()


def replayed(answer, selector):
    """How many cells the selector finds in each frame."""
    slider, counts = answer.get_by_role("slider"), []
    for index in range(int(slider.get_attribute("max")) + 1):
        slider.fill(str(index))
        counts.append(answer.locator(selector).count())
    return counts
