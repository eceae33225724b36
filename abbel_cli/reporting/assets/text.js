"use strict";
// Shows text. Whatever a model or a user wrote only ever becomes text nodes.

const SHORT_CHARACTERS = 160;
const LONG_CHARACTERS = 600;
const LONG_LINES = 10;
const MOST_DIFF_CELLS = 4e6;
const $ = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

const button = (className, onclick, ...children) => Object.assign(make("button", className, ...children), { onclick });
const tag = (kind, text) => make("span", `tag ${kind}`, text);
const words = (name) => name.replaceAll("_", " ");
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

// Rounds a number, unless that would turn it into a whole one.
function shown(value) {
  if (typeof value !== "number") return asText(value);
  const rounded = Math.abs(value) < 0.01 ? +value.toPrecision(2) : +value.toFixed(3);
  return String(Number.isInteger(rounded) ? +value.toPrecision(12) : rounded);
}

const fact = ([name, value]) => make("span", "fact", make("span", "muted", `${words(name)} `), shown(value));

// The text, with each match of `pattern` marked.
function marked(text, pattern) {
  const pieces = pattern ? text.split(new RegExp(`(${pattern.source})`, "i")) : [text];
  return pieces.map((piece, place) => (place % 2 ? make("mark", "", piece) : piece));
}

// The words of `after`, with those added since `before` marked, by their longest common subsequence.
// Removed words are drawn by the style sheet from an attribute, so that they are never selected or copied.
function changes(before, after) {
  const [a, b] = [before, after].map((text) => text.match(/[\p{L}\p{N}]+|\s+|[^]/gu) ?? []);
  const width = b.length + 1;
  if (a.length * b.length > MOST_DIFF_CELLS) return [after];
  const common = new Uint16Array((a.length + 1) * width);
  const at = (i, j) => common[i * width + j];
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      common[i * width + j] = a[i] === b[j] ? at(i + 1, j + 1) + 1 : Math.max(at(i + 1, j), at(i, j + 1));
    }
  }
  const runs = [];
  const add = (kind, text) => (runs.at(-1)?.kind === kind ? (runs.at(-1).text += text) : runs.push({ kind, text }));
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    if (a[i] === b[j]) add("span", (i++, b[j++]));
    else if (j === b.length || (i < a.length && at(i + 1, j) >= at(i, j + 1))) add("del", a[i++]);
    else add("ins", b[j++]);
  }
  return runs.map(({ kind, text }) => {
    const element = make(kind, "", kind !== "del" && text);
    if (kind === "del") element.dataset.text = text;
    return element;
  });
}

// A labelled text. A long one is clipped until its button is pressed, unless it holds what was searched for.
function field(name, text, { pattern, before, notes = [] } = {}) {
  const found = pattern?.test(text);
  const body = make("div", "text", found || before == null ? marked(text, pattern) : changes(before, text));
  const element = make("div", "field", make("div", "label", make("span", "", name), ...notes), body);
  element.dataset.name = name;
  element.classList.toggle("broad", text.length > SHORT_CHARACTERS);
  if (text.length > LONG_CHARACTERS || text.split("\n").length > LONG_LINES) {
    const clip = (clipped) => {
      body.classList.toggle("clipped", clipped);
      toggle.textContent = clipped ? `Show all ${counted(text.length, "character")}` : "Show less";
    };
    const toggle = button("link", () => clip(!body.classList.contains("clipped")));
    clip(!found);
    element.append(toggle);
  }
  return element;
}

// Fields that the page does not know by name: short ones as facts, the others as labelled texts.
function otherFields(record) {
  const entries = Object.entries(record).filter(([, value]) => value != null);
  const isShort = ([, value]) => typeof value !== "object" && String(value).length <= 40;
  const texts = entries.filter((entry) => !isShort(entry)).map(([name, value]) => field(words(name), asText(value)));
  return { facts: entries.filter(isShort).map(fact), texts };
}
