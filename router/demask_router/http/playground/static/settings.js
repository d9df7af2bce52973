// A form for one set of decoding settings. It offers only those that the model, its loop and its rule
// read, since the server refuses the others.

import { element } from "./dom.js";

const CACHE_SETTINGS = ["prefix_look", "after_look", "warmup_steps"];
const MAX_TOKENS = { type: "int", low: 1, help: "The most tokens in an answer. Empty leaves it to the model." };

export class SettingsForm {
  #form;
  #model;
  #declared; // Each setting's type, default, range and help, by its name.
  #chosen = {}; // What the user has set. It keeps the values of settings that are out of sight.
  #showsMore = false;
  #hasMaxTokens = true;

  constructor(form) {
    this.#form = form;
    form.addEventListener("submit", (event) => event.preventDefault());
    form.addEventListener("input", (event) => this.#choose(event.target));
    // The browser can point at a bad value only if it is in sight.
    form.addEventListener("invalid", (event) => event.target.closest("details")?.setAttribute("open", ""), true);
  }

  offer(model, declared, chosen = {}) {
    this.#model = model;
    this.#declared = { ...declared, max_tokens: MAX_TOKENS };
    this.#chosen = chosen;
    this.#draw();
  }

  // Holes have their own sizes, and take no max_tokens.
  offerMaxTokens(isOffered) {
    if (isOffered === this.#hasMaxTokens) return;
    this.#hasMaxTokens = isOffered;
    if (this.#model) this.#draw();
  }

  // If a value is bad, the browser says so beside it.
  check() {
    return this.#form.reportValidity();
  }

  // The settings in sight that differ from the model's defaults.
  values() {
    const names = this.#names().all.filter((name) => this.#value(name) !== this.#default(name));
    return Object.fromEntries(names.map((name) => [name, this.#value(name)]));
  }

  // What tells this form's answers from another's, such as "rule threshold, threshold 0.5".
  summary() {
    const names = new Set([...this.#names().main, ...Object.keys(this.values())]);
    return [...names].map((name) => `${name} ${this.#value(name)}`).join(", ");
  }

  #loop() {
    const isChanged = this.#chosen.loop && this.#chosen.loop !== this.#model.loop;
    return isChanged ? this.#model.loops.find((loop) => loop.name === this.#chosen.loop) : this.#model;
  }

  #default(name) {
    if (name === "loop") return this.#model.loop;
    if (name === "seed") return undefined; // The router picks one.
    return this.#loop().defaults?.[name] ?? this.#model.defaults[name] ?? this.#declared[name].default;
  }

  #value(name) {
    return this.#chosen[name] ?? this.#default(name);
  }

  // `main` has those that decide what is unmasked.
  #names() {
    const loop = this.#loop();
    const rule = loop.rules.find((each) => each.name === this.#value("rule"));
    const hasCache = !["none", ""].includes(this.#value("cache"));
    const canVary = (name) =>
      name in this.#declared &&
      !this.#model.fixed_settings.includes(name) &&
      (hasCache || !CACHE_SETTINGS.includes(name));

    const main = [
      ...(this.#model.loops.length ? ["loop"] : []),
      ...(rule ? ["rule", ...rule.settings] : []),
    ].filter(canVary);
    const others = loop.settings.filter((name) => canVary(name) && !["loop", "rule"].includes(name));
    const limit = this.#hasMaxTokens ? ["max_tokens"] : [];
    return { main, all: [...new Set([...main, ...limit, ...others])] };
  }

  #choose(input) {
    const name = input.name;
    if (input.type === "checkbox") {
      this.#chosen[name] = input.checked;
    } else if (input.type === "number") {
      this.#chosen[name] = input.value === "" ? undefined : input.valueAsNumber;
    } else {
      this.#chosen[name] = input.value;
      if (name === "loop") delete this.#chosen.rule; // The new loop may not have it.
      this.#draw(); // A choice can change which settings are read.
      this.#form.elements[name].focus();
    }
  }

  #draw() {
    const { main, all } = this.#names();
    const inSight = all.filter((name) => main.includes(name) || ["max_tokens", "temperature"].includes(name));
    const folded = all.filter((name) => !inSight.includes(name));
    const more = element("details", { open: this.#showsMore, hidden: !folded.length });
    more.append(element("summary", {}, "More settings"), ...folded.map((name) => this.#field(name)));
    more.addEventListener("toggle", () => (this.#showsMore = more.open));
    this.#form.querySelector("div").replaceChildren(...inSight.map((name) => this.#field(name)), more);
  }

  #field(name) {
    const input = this.#input(name);
    input.name = name;
    return element("label", { title: this.#declared[name].help }, element("code", {}, name), input);
  }

  #input(name) {
    const { type, low, high } = this.#declared[name];
    const value = this.#value(name);
    if (type === "bool") return element("input", { type: "checkbox", checked: value });
    if (type === "str") {
      const options = this.#choices(name).map((choice) => new Option(choice, choice, false, choice === value));
      return element("select", {}, ...options);
    }
    return element("input", {
      type: "number",
      step: type === "int" ? "1" : "any",
      // JavaScript would round a larger whole number, and so send another seed than was typed.
      min: Math.max(low ?? -Infinity, Number.MIN_SAFE_INTEGER),
      max: Math.min(high ?? Infinity, Number.MAX_SAFE_INTEGER),
      value: value ?? "",
      placeholder: this.#default(name) ?? "auto",
    });
  }

  #choices(name) {
    if (name === "loop") return this.#model.loops.map((loop) => loop.name);
    if (name === "rule") return this.#loop().rules.map((rule) => rule.name);
    return this.#declared[name].choices.filter(Boolean);
  }
}
