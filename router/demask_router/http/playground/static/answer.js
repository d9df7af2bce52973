// The card of one answer: its tokens, the replay's controls, its figures and any calls of tools.

import { byId, counted, element } from "./dom.js";
import { Recording } from "./recording.js";
import { showSnippet } from "./snippets.js";

const SLOW_FRAME_MILLISECONDS = 160; // A GPU's step is far too short to see.
const ENDINGS = { length: "cut off at max_tokens" };

export class Answer {
  card = byId("answer").content.firstElementChild.cloneNode(true);
  recording = new Recording();
  #request;
  #slider = this.card.querySelector("input");
  #onChange;
  #shown = 0; // The index of the frame in sight.
  #timer = null; // It is set while the next frame waits for its turn.
  #isRunning = true; // Whether frames may still arrive.
  #isPlaying = true; // Whether the frame in sight moves on by itself. If not, the user has paused it, or it has ended.

  // `onChange` is called whenever the card has been drawn.
  constructor(request, title, onChange) {
    this.#request = request;
    this.#onChange = onChange;
    this.card.querySelector("h3").textContent = title;
    this.#slider.addEventListener("input", () => this.#pauseAt(this.#slider.valueAsNumber));
    this.card.querySelector(".play").addEventListener("click", () => this.#playOrPause());
    for (const button of this.card.querySelectorAll("[data-language]")) {
      button.addEventListener("click", () => showSnippet(button.dataset.language, this.#repeatableRequest()));
    }
  }

  get isPlaying() {
    return this.#isPlaying;
  }

  // It never throws: a failure is shown on the card, under what has arrived.
  async run(model, signal) {
    const figures = this.card.querySelector(".figures");
    figures.textContent = "Running…";
    this.#draw();
    try {
      await this.recording.record(this.#request, model, signal, () => this.#follow());
      figures.textContent = figuresOf(this.recording.ending);
    } catch (error) {
      figures.textContent = signal.aborted ? "Stopped" : "Failed";
      if (!signal.aborted) this.card.querySelector(".problem").textContent = error.message;
      this.#pauseAt(this.#last);
    }
    this.#isRunning = false;
    this.#follow();
  }

  // Skips the frames that slow motion has not shown yet.
  catchUp() {
    if (!this.#isPlaying) return;
    this.#shown = this.#last;
    this.#follow();
  }

  // `onResults` gets the messages that hold what the user says that the tools returned.
  askForResults(onResults) {
    const calls = this.recording.message.tool_calls;
    const inputs = calls.map(() => element("input", { placeholder: "What the tool returns" }));
    const labels = calls.map(({ function: called }, index) =>
      element("label", { className: "wide" }, element("code", {}, `${called.name}(${called.arguments})`), inputs[index]),
    );
    const form = element("form", { className: "calls" }, ...labels, element("button", {}, "Send results"));
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      onResults(calls.map((call, index) => ({ role: "tool", tool_call_id: call.id, content: inputs[index].value })));
    });
    this.card.append(form);
  }

  #draw() {
    const { frames } = this.recording;
    const isFinal = this.recording.ending && this.#shown === this.#last;
    const cells = this.recording.cellsAt(this.#shown);
    const box = this.card.querySelector(".tokens");
    while (box.children.length > cells.length) box.lastChild.remove();
    while (box.children.length < cells.length) box.append(element("span"));
    cells.forEach((cell, position) => {
      const isOpen = position >= frames[this.#shown].settled;
      drawCell(box.children[position], { ...cell, isOpen, change: isFinal ? "" : cell.change }, frames.at(-1).steps);
    });

    const step = `Step ${frames[this.#shown].steps} of ${frames.at(-1).steps}`;
    this.#slider.max = this.#last;
    this.#slider.value = this.#shown;
    this.#slider.ariaValueText = step;
    this.card.querySelector(".step").textContent = step;
    this.card.querySelector(".play").textContent = this.#isPlaying ? "Pause" : "Replay";
    this.card.querySelector(".replay").hidden = !this.#last;
    this.#onChange();
  }

  // A sampled answer comes again only with the seed that it had.
  #repeatableRequest() {
    const seed = this.recording.ending?.seed;
    return seed === undefined ? this.#request : { ...this.#request, body: { ...this.#request.body, seed } };
  }

  get #last() {
    return this.recording.frames.length - 1;
  }

  // Keeps up with a recording that has grown or ended.
  #follow() {
    if (!this.#isPlaying) {
      this.#draw();
      return;
    }
    if (!byId("slow").checked) this.#shown = this.#last;
    this.#timer ??= setTimeout(() => this.#advance(), 0);
  }

  // Shows the next frame. At the last, it waits for `#follow` if more can come, and otherwise ends.
  #advance() {
    this.#timer = null;
    const hasCaughtUp = this.#shown === this.#last;
    if (!hasCaughtUp) {
      this.#shown += 1;
      this.#timer = setTimeout(() => this.#advance(), SLOW_FRAME_MILLISECONDS);
    }
    this.#isPlaying = !hasCaughtUp || this.#isRunning;
    this.#draw();
  }

  #pauseAt(index) {
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#isPlaying = false;
    this.#shown = index;
    this.#draw();
  }

  #playOrPause() {
    if (this.#isPlaying) {
      this.#pauseAt(this.#shown);
      return;
    }
    if (this.#shown === this.#last && !this.#isRunning) this.#shown = 0;
    this.#isPlaying = true;
    this.#timer = setTimeout(() => this.#advance(), SLOW_FRAME_MILLISECONDS);
    this.#draw();
  }
}

function drawCell(span, cell, totalSteps) {
  const text = cell.masked ? "" : cell.text;
  if (span.textContent !== text) span.textContent = text;
  const kinds = [cell.masked && "masked", cell.given && "given", cell.isOpen && "open", cell.change];
  span.className = ["token", ...kinds.filter(Boolean)].join(" ");

  const isScored = cell.step !== undefined;
  span.title = isScored ? `Fixed at step ${cell.step}, with confidence ${(100 * cell.confidence).toFixed(1)}%` : "";
  span.classList.toggle("scored", isScored);
  if (isScored) {
    // Both go from 0 to 1. The style sheet picks the one that the user has asked for.
    span.style.setProperty("--lateness", (cell.step - 1) / Math.max(totalSteps - 1, 1));
    span.style.setProperty("--doubt", 1 - cell.confidence);
  }
}

function figuresOf({ steps, tokens, seconds, finishReason }) {
  // SGLang does not tell its steps.
  const perStep = steps ? [counted(steps, "step"), `${(tokens / steps).toFixed(1)} tokens per step`] : [];
  const figures = [counted(tokens, "token"), ...perStep, `${seconds.toFixed(2)} s`, ENDINGS[finishReason]];
  return figures.filter(Boolean).join(" · ");
}
