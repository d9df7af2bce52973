// Requests that the demo model can answer. Each has values for the composer's fields.

const MIA = "Convert to JSON: Mia, 27, is a pilot in Tokyo.";

export const SCHEMA = `{
  "type": "object",
  "properties": {
    "name": {"type": "string"},
    "age": {"type": "integer"}
  },
  "required": ["name", "age"],
  "additionalProperties": false
}`;

export const TOOLS = `[{
  "type": "function",
  "function": {
    "name": "weather",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
  }
}]`;

export const EXAMPLES = {
  Arithmetic: { mode: "chat", message: "What is 17 + 8 - 5 + 19 - 12 + 20 + 6 - 14?" },
  Sorting: {
    mode: "chat",
    message:
      "Sort these numbers: 42, 7, 93, 15, 68, 3, 77, 21, 56, 88, 34, 9, 61, 50, 12, 99, 28, 73, 45, 84, 19, 66, 31, 5",
  },
  "People as JSON": {
    mode: "chat",
    message:
      "Convert to JSON: Alice is 30 years old, lives in Paris and works as a doctor. " +
      "Omar is an engineer from Cairo, aged 45. Mia, 27, is a pilot in Tokyo.",
  },
  "A schema": { mode: "schema", message: MIA, schema: SCHEMA },
  "A tool": { mode: "tools", message: "What is the weather in Oslo and Lima?", tools: TOOLS },
  "Two holes": { mode: "holes", message: MIA, holes: '[\n  {"name": "{{1}}", "age": 27, "city": "{{1}}", "job": "pilot"}\n]', ending: '"' },
};
