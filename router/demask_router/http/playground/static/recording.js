// An answer as it stood after each step.
//
// A cell is one position: { id, text, masked, given, step, confidence }, with as much of that as is
// known. A frame is { steps, settled, open }: its first `settled` cells are the answer's final
// `tokens`, and `open` has the cells that follow them.

import { fetchChunks, fetchJson } from "./api.js";
import { COMPLETION, INFILL } from "./requests.js";

const MASK = { text: "", masked: true };

export class Recording {
  tokens = [];
  frames = [{ steps: 0, settled: 0, open: [] }];
  message = { role: "assistant", content: "" }; // The answer, as a later turn sends it back.
  ending = null; // It becomes { steps, tokens, seconds, finishReason }, with a `seed` if it was sampled.
  #beginsWithMasks = false;
  #decoder = new TextDecoder(); // A character's bytes may lie in several tokens.

  // Makes the request, and calls `onChange` whenever there is more to show.
  async record({ path, body }, model, signal, onChange) {
    // The loops that have no rule guess tokens from the start.
    const loop = model.loops.find((each) => each.name === body.loop) ?? model;
    this.#beginsWithMasks = model.has_drafts && loop.rules.length > 0;
    const began = performance.now();
    const watched = model.has_logprobs ? { ...body, logprobs: path === COMPLETION ? 0 : true } : body;
    const ending =
      path === INFILL
        ? this.#addFills(body.parts, await fetchJson(path, watched, signal))
        : await this.#stream(path, { ...watched, drafts: model.has_drafts }, signal, onChange);
    if (!(body.temperature ?? model.defaults.temperature)) delete ending.seed;
    this.ending = { ...ending, seconds: (performance.now() - began) / 1000 };
  }

  // A frame's cells. Each has the `change` that brought it about, if it has just changed.
  cellsAt(index) {
    const before = index ? this.#cells(this.frames[index - 1]) : [];
    return this.#cells(this.frames[index]).map((cell, position) => {
      // A draft's token that lasted to the end has its step and confidence there.
      const final = this.tokens[position];
      const known = !cell.masked && final?.id === cell.id ? final : cell;
      return { ...cell, step: known?.step, confidence: known?.confidence, change: changeOf(before[position], cell) };
    });
  }

  #cells(frame) {
    return [...this.tokens.slice(0, frame.settled), ...frame.open];
  }

  async #stream(path, body, signal, onChange) {
    const ending = {};
    const streamed = { ...body, return_token_ids: true, stream: true, stream_options: { include_usage: true } };
    for await (const { choices, usage } of fetchChunks(path, streamed, signal)) {
      if (usage) ending.tokens = usage.completion_tokens;
      for (const choice of choices) {
        if (choice.draft) this.#addDraft(choice.draft);
        else this.#addCommit(choice);
        if (choice.finish_reason) {
          ending.finishReason = choice.finish_reason;
          ending.steps = choice.steps;
          ending.seed = choice.seed;
          this.#finish(choice.steps);
        }
      }
      onChange();
    }
    return ending;
  }

  #addDraft({ offset, steps, token_ids, pieces, masked }) {
    const open = token_ids.map((id, index) => ({ id, text: pieces[index], masked: masked[index] }));
    // A step that commits some tokens may also leave a draft, and both belong in one frame.
    if (this.frames.length > 1 && this.frames.at(-1).steps >= steps) this.frames.pop();
    this.#addFrame({ steps, settled: offset, open });
  }

  // The server sends nothing before the first step, which is when the first block's length shows.
  #addFrame(frame) {
    if (this.#beginsWithMasks && this.frames.length === 1) {
      this.frames[0].open = Array(frame.settled + frame.open.length).fill(MASK);
    }
    this.frames.push(frame);
  }

  #addCommit(choice) {
    const { content, reasoning, tool_calls } = choice.delta ?? { content: choice.text };
    this.message.content += content ?? "";
    for (const { id, type, function: called } of tool_calls ?? []) {
      (this.message.tool_calls ??= []).push({ id, type, function: called });
    }
    const cells = choice.logprobs ? this.#scoredCells(choice) : [{ text: (reasoning ?? "") + (content ?? "") }];
    if (!cells.length) return;
    this.tokens.push(...cells);
    const steps = Math.max(this.frames.at(-1).steps + 1, ...cells.map((cell) => cell.step ?? 0));
    this.#addFrame({ steps, settled: this.tokens.length, open: [] });
  }

  // A choice of a completion or of a chat, or a hole's fill.
  #scoredCells({ logprobs, token_ids, fixed_at, text }) {
    const texts = logprobs.content?.map((token) => this.#decode(token.bytes)) ?? cut(text, logprobs.text_offset);
    const values = logprobs.content?.map((token) => token.logprob) ?? logprobs.token_logprobs;
    return token_ids.map((id, index) => ({
      id,
      text: texts[index],
      step: fixed_at[index] + 1, // The server counts steps from 0.
      confidence: Math.exp(values[index]),
    }));
  }

  #decode(bytes) {
    return this.#decoder.decode(Uint8Array.from(bytes), { stream: true });
  }

  // The last block may have held nothing but the stop id, and then no commit has replaced its draft.
  #finish(steps) {
    const last = this.frames.at(-1);
    if (last.open.length) this.frames.push({ steps, settled: this.tokens.length, open: [] });
    else last.steps = Math.max(last.steps, steps);
  }

  // Holes are not streamed, so their frames are rebuilt from the step that fixed each token.
  #addFills(parts, { fills, steps, seed, usage }) {
    const unused = [...fills];
    this.tokens = parts.flatMap((part) => {
      if (typeof part === "string") return [{ text: part, given: true }];
      if (Array.isArray(part)) return []; // These are the ids of the chat that comes before.
      const fill = unused.shift();
      return fill.logprobs ? withinText(this.#scoredCells(fill), fill.text) : [{ text: fill.text }];
    });
    this.frames = Array.from({ length: steps + 1 }, (_, step) => ({
      steps: step,
      settled: step === steps ? this.tokens.length : 0,
      open: step === steps ? [] : this.tokens.map((cell) => (cell.step > step ? MASK : cell)),
    }));
    return { steps, seed, tokens: usage.completion_tokens };
  }
}

function changeOf(before, cell) {
  if (cell.given) return "";
  if (!before || before.masked) return cell.masked ? "" : "new";
  if (cell.masked) return "returned";
  return before.id === cell.id ? "" : "edited";
}

// A stop string may end a fill in the middle of its last token.
function withinText(cells, text) {
  let start = 0;
  return cells.map((cell) => {
    const kept = text.slice(start, start + cell.text.length);
    start += cell.text.length;
    return { ...cell, text: kept };
  });
}

// Cuts a chunk's text at its tokens' offsets, which count characters from the answer's start.
function cut(text, offsets) {
  const characters = Array.from(text);
  const starts = offsets.map((offset) => offset - offsets[0]);
  return starts.map((start, index) => characters.slice(start, starts[index + 1]).join(""));
}
