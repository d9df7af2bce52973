// The turns on the page. A turn has one answer for each set of settings in use.

import { Answer } from "./answer.js";
import { byId, element } from "./dom.js";

export class Conversation {
  messages = []; // The last finished chat, with the first of its answers.
  #answers = [];
  #running = null; // An AbortController, while a turn's requests run.
  #chooseVariants;

  // `chooseVariants` gives the `title` and `settings` of each answer, or none if a setting is bad.
  constructor(chooseVariants) {
    this.#chooseVariants = chooseVariants;
  }

  // Runs a turn, and returns whether it got an answer. `heading` is shown as the user's words.
  async ask(request, model, heading) {
    if (this.#running) {
      byId("mistake").textContent = "An answer is still running. Wait for it, or press Stop.";
      return false;
    }
    const answers = this.#chooseVariants().map(({ title, settings }) => {
      const body = { ...request.body, ...settings };
      return new Answer({ ...request, body }, title, () => this.#drawButtons());
    });
    if (!answers.length) return false;
    this.#show(heading, answers);

    this.#running = new AbortController();
    const { signal } = this.#running;
    await Promise.all(answers.map((answer) => answer.run(model, signal)));
    this.#running = null;
    this.#drawButtons();
    byId("mistake").textContent = "";

    // A card has left the page if the user has pressed Clear.
    const finished = answers.filter((answer) => answer.recording.ending && answer.card.isConnected);
    if (request.body.messages) this.#goOnFrom(finished, request, model);
    return finished.length > 0;
  }

  // In slow motion, an answer goes on playing after its request has ended. This ends both.
  stop() {
    this.#running?.abort();
    this.catchUp();
  }

  catchUp() {
    for (const answer of this.#answers) answer.catchUp();
  }

  clear() {
    this.stop();
    this.messages = [];
    this.#answers = [];
    byId("turns").replaceChildren();
    byId("welcome").hidden = false;
  }

  #show(heading, answers) {
    this.#answers.push(...answers);
    const cards = element("div", { className: "answers" }, ...answers.map((answer) => answer.card));
    const turn = element("section", { className: "turn" }, element("p", { className: "asked" }, heading), cards);
    byId("turns").append(turn);
    byId("welcome").hidden = true;
    turn.scrollIntoView({ block: "start" });
  }

  #goOnFrom(finished, request, model) {
    const chatWith = (answer) => [...request.body.messages, answer.recording.message];
    const hasCalls = (answer) => Boolean(answer.recording.message.tool_calls);
    // Calls join the chat only with their results, since a model expects those next.
    if (finished.length && !hasCalls(finished[0])) this.messages = chatWith(finished[0]);
    for (const answer of finished.filter(hasCalls)) {
      answer.askForResults((results) => {
        const body = { ...request.body, messages: [...chatWith(answer), ...results] };
        const heading = results.map((result) => `Result: ${result.content}`).join("\n");
        this.ask({ ...request, body }, model, heading);
      });
    }
  }

  #drawButtons() {
    const canStop = Boolean(this.#running) || this.#answers.some((answer) => answer.isPlaying);
    // A button that is disabled while it has the focus would drop the keyboard's place.
    if (!canStop && document.activeElement === byId("stop")) byId("send").focus();
    byId("send").ariaDisabled = Boolean(this.#running);
    byId("stop").disabled = !canStop;
  }
}
