// Joins the page's controls to the conversation, and keeps them in step with the router's models.

import { fetchJson, KeyError } from "./api.js";
import { Conversation } from "./conversation.js";
import { byId, element } from "./dom.js";
import { EXAMPLES, SCHEMA, TOOLS } from "./examples.js";
import { modesOf, requestOf } from "./requests.js";
import { SettingsForm } from "./settings.js";

const RETRY_MILLISECONDS = 2000;
const DEMO_MODEL = "demask-demo";
const SCALES = { none: ["", ""], step: ["first", "last"], confidence: ["100%", "0%"] };

const composer = byId("composer");
const fields = composer.elements;
const forms = { A: new SettingsForm(byId("settings-a")), B: new SettingsForm(byId("settings-b")) };
const conversation = new Conversation(chooseVariants);
let catalog = null; // The router's models, and the declarations of the settings.
let model = null;
let connecting = new AbortController();

// Asks for the models until the router has one, or wants another key.
async function connect() {
  connecting.abort();
  connecting = new AbortController();
  const { signal } = connecting;
  try {
    catalog = await fetchJson("playground/models", null, signal);
    showModels();
  } catch (error) {
    if (signal.aborted) return;
    if (error instanceof KeyError) {
      byId("connection").textContent = `${error.message} Type it in, and press Enter.`;
      byId("key").focus();
    } else {
      byId("connection").textContent = `Waiting for the server. ${error.message}`;
      setTimeout(() => signal.aborted || connect(), RETRY_MILLISECONDS);
    }
  }
}

function showModels() {
  const names = catalog.models.filter((each) => each.has_tokenizer).map((each) => each.name);
  byId("connection").textContent = names.length ? "" : "No model here has a tokenizer, which the playground needs.";
  byId("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === model?.name)));
  // A new key should not undo the user's settings.
  if (names.length && !names.includes(model?.name)) chooseModel();
}

function chooseModel() {
  model = catalog.models.find((each) => each.name === byId("model").value);
  forms.A.offer(model, catalog.settings);
  forms.B.offer(model, catalog.settings, { threshold: model.defaults.threshold > 0.5 ? 0.5 : 0.9 });
  byId("remember").checked = model.name !== DEMO_MODEL; // The demo model knows only single questions.
  byId("conversation").hidden = !model.has_chat_template;
  byId("send").disabled = false;

  const modes = modesOf(model);
  for (const radio of fields.mode) radio.parentElement.hidden = !modes[radio.value];
  if (!modes[fields.mode.value]) fields.mode.value = "chat";
  const examples = Object.entries(EXAMPLES).filter(([, example]) => modes[example.mode]);
  byId("examples").replaceChildren(element("span", { className: "hint" }, "Try"), ...examples.map(exampleButton));
  showChoices();
}

function exampleButton([name, example]) {
  const button = element("button", { type: "button", className: "example" }, name);
  button.addEventListener("click", () => {
    for (const [field, value] of Object.entries(example)) fields[field].value = value;
    showChoices();
    composer.requestSubmit();
  });
  return button;
}

// Shows the parts of the page that go with the mode, the comparison and the colours.
function showChoices() {
  for (const label of composer.querySelectorAll("[data-mode]")) label.hidden = label.dataset.mode !== fields.mode.value;
  for (const form of Object.values(forms)) form.offerMaxTokens(fields.mode.value !== "holes");
  document.body.classList.toggle("comparing", byId("compare").checked);
  document.body.dataset.colour = byId("colour").value;
  const [low, high] = SCALES[byId("colour").value];
  byId("scale").firstChild.textContent = low;
  byId("scale").lastChild.textContent = high;
}

function chooseVariants() {
  const names = byId("compare").checked ? ["A", "B"] : ["A"];
  if (!names.every((name) => forms[name].check())) return [];
  return names.map((name) => ({
    title: names.length > 1 ? `${name}: ${forms[name].summary()}` : "",
    settings: forms[name].values(),
  }));
}

function earlierMessages() {
  const system = byId("system").value;
  const turns = byId("remember").checked ? conversation.messages.filter((each) => each.role !== "system") : [];
  return system ? [{ role: "system", content: system }, ...turns] : turns;
}

async function send() {
  const typed = Object.fromEntries(new FormData(composer));
  byId("mistake").textContent = "";
  try {
    const request = await requestOf(typed, model, earlierMessages());
    const isAnswered = await conversation.ask(request, model, typed.message);
    // A chat moves on. Otherwise the message stays, to be tried again with other settings.
    const isChat = typed.mode === "chat" && byId("remember").checked && !byId("compare").checked;
    if (isAnswered && isChat && fields.message.value === typed.message) fields.message.value = "";
  } catch (error) {
    byId("mistake").textContent = error.message;
  }
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (model) send();
});
fields.message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !byId("snippet").open) conversation.stop();
});
byId("stop").addEventListener("click", () => conversation.stop());
byId("clear").addEventListener("click", () => conversation.clear());
byId("slow").addEventListener("change", () => conversation.catchUp());
byId("key").addEventListener("change", connect);
byId("model").addEventListener("change", chooseModel);
for (const id of ["modes", "compare", "colour"]) byId(id).addEventListener("change", showChoices);

fields.schema.value = SCHEMA;
fields.tools.value = TOOLS;
byId("slow").checked = !matchMedia("(prefers-reduced-motion: reduce)").matches;
showChoices();
connect();
