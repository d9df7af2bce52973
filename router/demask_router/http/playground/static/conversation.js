// The turns on the page. A turn has one answer for each set of settings in use.

import { Answer } from "./answer.js";
import { byId, element } from "./dom.js";

export class Conversation {
  messages = []; // The last finished chat, with the first of its answers.
  #running = null; // An AbortController, while a turn runs.
  #chooseVariants;

  // `chooseVariants` gives the `title` and `settings` of each answer, or none if a setting is bad.
  constructor(chooseVariants) {
    this.#chooseVariants = chooseVariants;
  }

  // Begins a turn, and returns whether it could. `heading` is shown as the user's words.
  ask(request, model, heading) {
    const variants = this.#running ? [] : this.#chooseVariants(request);
    if (!variants.length) return false;
    const answers = variants.map(
      ({ title, settings }) => new Answer({ ...request, body: { ...request.body, ...settings } }, title),
    );
    const cards = element("div", { className: "answers" }, ...answers.map((answer) => answer.card));
    const turn = element("section", { className: "turn" }, element("p", { className: "asked" }, heading), cards);
    byId("turns").append(turn);
    byId("welcome").hidden = true;
    turn.scrollIntoView({ block: "start" });
    this.#run(answers, request, model);
    return true;
  }

  stop() {
    this.#running?.abort();
  }

  clear() {
    this.stop();
    this.messages = [];
    byId("turns").replaceChildren();
    byId("welcome").hidden = false;
  }

  async #run(answers, request, model) {
    const running = new AbortController();
    this.#setRunning(running);
    await Promise.all(answers.map((answer) => answer.run(model, running.signal)));
    this.#setRunning(null);
    const wasCleared = !answers[0].card.isConnected;
    if (request.body.messages && !wasCleared) this.#goOnFrom(answers, request, model);
  }

  #goOnFrom(answers, request, model) {
    const finished = answers.filter((answer) => answer.recording.ending);
    const chatWith = (answer) => [...request.body.messages, answer.recording.message];
    if (finished.length) this.messages = chatWith(finished[0]);
    for (const answer of finished.filter((each) => each.recording.message.tool_calls)) {
      answer.askForResults((results) => {
        const body = { ...request.body, messages: [...chatWith(answer), ...results] };
        const heading = results.map((result) => `Result: ${result.content}`).join("\n");
        this.ask({ ...request, body }, model, heading);
      });
    }
  }

  #setRunning(controller) {
    this.#running = controller;
    // A button that is disabled while it has the focus would drop the keyboard's place.
    if (!controller && document.activeElement === byId("stop")) byId("send").focus();
    byId("send").ariaDisabled = Boolean(controller);
    byId("stop").disabled = !controller;
  }
}
