// A request as a program. It reads the key from the environment, so that none is pasted by accident.

import { apiKey } from "./api.js";
import { byId } from "./dom.js";
import { CHAT, COMPLETION } from "./requests.js";

const OPENAI_FIELDS = ["model", "messages", "prompt", "tools", "max_tokens", "temperature", "top_p", "seed"];
const PYTHON_CALLS = {
  [CHAT]: { method: "chat.completions.create", result: "reply.choices[0].message" },
  [COMPLETION]: { method: "completions.create", result: "reply.choices[0].text" },
};

export async function showSnippet(language, request) {
  const dialog = byId("snippet");
  const box = dialog.querySelector("textarea");
  box.value = language === "curl" ? asCurl(request) : asPython(request);
  dialog.showModal();
  box.select();
  const status = dialog.querySelector("[role=status]");
  try {
    await navigator.clipboard.writeText(box.value);
    status.textContent = "Copied.";
  } catch {
    // Browsers keep the clipboard from pages that are neither on HTTPS nor on localhost.
    status.textContent = "It is selected, so you can copy it.";
  }
}

function asCurl({ path, body }) {
  return [
    `curl ${shellQuoted(new URL(path, location.href).href)}`,
    ...(apiKey() ? ['-H "Authorization: Bearer $DEMASK_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    `-d ${shellQuoted(JSON.stringify(body, null, 2))}`,
  ].join(" \\\n  ");
}

function shellQuoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}

function asPython({ path, body }) {
  const baseUrl = pythonValue(new URL("v1", location.href).href);
  const key = apiKey() ? 'os.environ["DEMASK_API_KEY"]' : '"unused"';
  return [
    ...(apiKey() ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${baseUrl}, api_key=${key})`,
    ...(path in PYTHON_CALLS ? completionLines(PYTHON_CALLS[path], body) : infillLines(body)),
    "",
  ].join("\n");
}

function completionLines({ method, result }, body) {
  const fields = Object.entries(body);
  const keywords = fields.filter(([name]) => OPENAI_FIELDS.includes(name));
  const extras = fields.filter(([name]) => !OPENAI_FIELDS.includes(name));
  if (extras.length) keywords.push(["extra_body", Object.fromEntries(extras)]);
  const lines = keywords.map(([name, value]) => `    ${name}=${pythonValue(value)},`);
  return [`reply = client.${method}(`, ...lines, ")", `print(${result})`];
}

function infillLines(body) {
  return [
    `body = ${pythonValue(body)}`,
    'reply = client.post("/infill", body=body, cast_to=object)',
    'print([fill["text"] for fill in reply["fills"]])',
  ];
}

function pythonValue(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(pythonValue).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  const entries = Object.entries(value).map(([name, each]) => `${pythonValue(name)}: ${pythonValue(each)}`);
  return `{${entries.join(", ")}}`;
}
