// Turns what the user has typed into requests. A request is a path and a body, without settings.

import { fetchJson } from "./api.js";

export const CHAT = "v1/chat/completions";
export const COMPLETION = "v1/completions";
export const INFILL = "v1/infill";

const HOLE = /\{\{\s*(\d+)\s*\}\}/;

export function modesOf(model) {
  return { chat: true, schema: model.has_grammar, tools: model.has_chat_template, holes: model.has_infill };
}

// `typed` has the composer's fields, and `earlier` the messages that go before the new one.
export async function requestOf(typed, model, earlier) {
  const messages = [...earlier, { role: "user", content: typed.message }];
  if (typed.mode === "holes") return infillRequest(typed, model, messages);
  if (!typed.message.trim()) throw new Error("Type a message first.");

  const body = { model: model.name };
  if (model.has_chat_template) body.messages = messages;
  else body.prompt = typed.message;
  if (typed.mode === "schema") body.json_schema = parseJson(typed.schema, "The schema");
  if (typed.mode === "tools") body.tools = parseJson(typed.tools, "The list of tools");
  return { path: model.has_chat_template ? CHAT : COMPLETION, body };
}

async function infillRequest(typed, model, messages) {
  // Splitting at a pattern with a group puts each hole's size at an odd index.
  const parts = typed.holes
    .split(HOLE)
    .map((part, index) => (index % 2 ? { hole: Number(part) } : part))
    .filter(Boolean);
  if (!parts.some((part) => typeof part !== "string")) throw new Error("The answer needs a hole, such as {{4}}.");

  if (parts.some((part) => part.hole === 0)) throw new Error("A hole needs room for a token at least, as in {{1}}.");

  const opening = [];
  if (typed.message && model.has_chat_template) {
    opening.push((await fetchJson("tokenize", { model: model.name, messages })).tokens);
  } else if (typed.message) {
    opening.push(typed.message);
  }
  const body = { model: model.name, parts: [...opening, ...parts] };
  if (typed.ending) body.stop = typed.ending.replaceAll("\\n", "\n");
  return { path: INFILL, body };
}

function parseJson(text, subject) {
  let value;
  try {
    value = JSON.parse(text);
  } catch (error) {
    throw new Error(`${subject} is not JSON: ${error.message}`);
  }
  if (value === null) throw new Error(`${subject} cannot be null.`); // The server would take it for unset.
  return value;
}
