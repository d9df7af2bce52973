// Calls to the router. Every failure is an Error whose message can be shown as it is.

import { byId } from "./dom.js";

export class KeyError extends Error {}

export function apiKey() {
  return byId("key").value.trim();
}

export async function fetchJson(path, body, signal) {
  const response = await send(path, body, signal);
  return response.json().catch(() => {
    throw new Error("The connection broke before the answer was complete.");
  });
}

// Yields the chunks of a streamed completion.
export async function* fetchChunks(path, body, signal) {
  const response = await send(path, body, signal);
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection broke before the answer was complete.");
}

// It ends quietly if the connection breaks, which the caller tells by the missing last event.
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}

async function send(path, body, signal) {
  const key = apiKey();
  if (/[^ -~]/.test(key)) throw new KeyError("An API key has only printable ASCII characters.");
  const request = { signal, headers: key ? { Authorization: `Bearer ${key}` } : {} };
  if (body) {
    request.method = "POST";
    request.headers["Content-Type"] = "application/json";
    request.body = JSON.stringify(body);
  }
  const response = await fetch(path, request).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.status === 401) {
    throw new KeyError(key ? "The API key is wrong." : "This server needs an API key.");
  }
  if (!response.ok) {
    // A proxy's error page is not JSON.
    const refusal = await response.json().catch(() => null);
    throw new Error(refusal?.error?.message ?? `The server answered with status ${response.status}.`);
  }
  return response;
}
