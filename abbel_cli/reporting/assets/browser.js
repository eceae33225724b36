"use strict";
// The episode browser. Text from models only ever becomes text nodes.

const PAGE = 50;
const MOST_DIFF_CELLS = 4e6;
const $ = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter((child) => child != null));
  return element;
}

const shown = (value) => (typeof value === "number" ? String(+value.toFixed(3)) : value ?? "–");
const tag = (kind, text) => make("span", `tag ${kind}`, text);

const episodes = JSON.parse($("index").textContent).flatMap(({ source, step, entries }, pack) =>
  entries.map(([index, outcome, reward, turns, task], place) => (
    { source, step: String(step ?? "none"), pack, place, index, outcome, reward, turns, task }
  )),
);

async function transcriptOf({ pack, place }) {
  const bytes = Uint8Array.from(atob($(`pack-${pack}`).textContent), (c) => c.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return (await new Response(stream).json())[place];
}

// The words of `after`, with those added and removed since `before` marked, by their longest common subsequence.
function changes(before, after) {
  const [a, b] = [before, after].map((text) => text.match(/[\p{L}\p{N}]+|\s+|[^]/gu) ?? []);
  const width = b.length + 1;
  if (a.length * b.length > MOST_DIFF_CELLS) return [after, make("div", "about", "too long to mark changes")];
  const common = new Uint16Array((a.length + 1) * width);
  const at = (i, j) => common[i * width + j];
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      common[i * width + j] = a[i] === b[j] ? at(i + 1, j + 1) + 1 : Math.max(at(i + 1, j), at(i, j + 1));
    }
  }
  const runs = [];
  const add = (kind, word) => (runs.at(-1)?.kind === kind ? (runs.at(-1).text += word) : runs.push({ kind, text: word }));
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    if (a[i] === b[j]) add("span", (i++, b[j++]));
    else if (j === b.length || (i < a.length && at(i + 1, j) >= at(i, j + 1))) add("del", a[i++]);
    else add("ins", b[j++]);
  }
  return runs.map(({ kind, text }) => make(kind, "", text));
}

function cell(content, ...about) {
  const notes = about.filter((note) => note != null);
  return make("td", "", make("div", "text", ...content), notes.length ? make("div", "about", ...notes) : null);
}

function turnsTable(turns) {
  const believes = turns.some((turn) => turn.belief != null);
  const knows = turns.some((turn) => turn.truth != null);
  const names = ["Turn", "Action", "Observation", ...(believes ? ["Belief"] : []), ...(knows ? ["Truth"] : [])];
  let previous = null;
  const rows = turns.map((turn, number) => {
    const slip = turn.action == null ? tag("error", "no action") : turn.valid === false ? tag("error", "invalid") : null;
    const named = turn.tag && turn.tag !== "action" ? turn.tag : null;
    const row = make("tr", "", make("td", "muted", String(number + 1)));
    row.append(cell([turn.action ?? turn.reply], named, slip), cell([turn.observation]));
    if (turn.belief != null) {
      const verdict = turn.belief_correct == null ? null : turn.belief_correct ? tag("success", "matches") : tag("failure", "wrong");
      row.append(cell(previous == null ? [turn.belief] : changes(previous, turn.belief), `${turn.belief_tokens ?? 0} tokens`, verdict));
      previous = turn.belief;
    } else if (believes) row.append(cell([]));
    if (knows) row.append(cell([turn.truth]));
    return row;
  });
  const head = make("tr", "", ...names.map((name) => make("th", "", name)));
  return make("table", "", make("thead", "", head), make("tbody", "", ...rows));
}

const place = (episode) => (episode.step === "none" ? episode.source : `step ${episode.step} · ${episode.source}`);
const fact = ([name, value]) => make("span", "", make("span", "muted", `${name} `), shown(value));
let opened = null;

async function show(episode, button) {
  opened = episode;
  $("list").querySelector("[aria-current]")?.removeAttribute("aria-current");
  button.setAttribute("aria-current", "true");
  const { task, facts, turns } = await transcriptOf(episode);
  if (opened !== episode) return;
  $("transcript").replaceChildren(
    make("h3", "", `Task ${episode.index} · ${place(episode)}`, tag(episode.outcome, episode.outcome)),
    make("p", "facts", ...[["reward", episode.reward], ...facts].map(fact)),
    make("div", "task", ...task.map((pair) => make("div", "", fact(pair)))),
    turnsTable(turns),
  );
  $("transcript").scrollTop = 0;
}

function entry(episode) {
  const button = make(
    "button", "",
    make("span", "", make("span", "muted", `#${episode.index} `), episode.task), tag(episode.outcome, episode.outcome),
    make("small", "", place(episode)), make("small", "", `${episode.turns} turn${episode.turns === 1 ? "" : "s"}`),
  );
  button.onclick = () => show(episode, button);
  return button;
}

let matches = [];
let start = 0;

function showPage(first) {
  start = first;
  const page = matches.slice(start, start + PAGE);
  $("list").replaceChildren(...page.map(entry));
  $("list").scrollTop = 0;
  $("count").textContent = page.length ? `${start + 1}–${start + page.length} of ${matches.length.toLocaleString("en")}` : "0 episodes";
  $("previous").disabled = start === 0;
  $("next").disabled = start + PAGE >= matches.length;
  if (page.length) return $("list").firstChild.click();
  opened = null;
  $("transcript").replaceChildren(make("p", "muted", "No episode fits these filters."));
}

// Offers the values that occur among `pool`, keeps the choice if it still occurs, and returns the episodes that fit it.
function narrow(name, pool, order) {
  const chosen = $(name).value;
  const values = [...new Set(pool.map((episode) => episode[name]))];
  if (order) values.sort(order);
  $(name).replaceChildren(new Option("all", ""), ...values.map((value) => new Option(value, value)));
  $(name).value = values.includes(chosen) ? chosen : "";
  return $(name).value ? pool.filter((episode) => episode[name] === chosen) : pool;
}

function filter() {
  const [outcome, text] = [$("outcome").value, $("search").value.toLowerCase()];
  const pool = narrow("step", narrow("source", episodes), (a, b) => a.localeCompare(b, "en", { numeric: true }));
  matches = pool.filter((episode) => (!outcome || episode.outcome === outcome) && episode.task.toLowerCase().includes(text));
  showPage(0);
}

narrow("outcome", episodes, (a, b) => b.localeCompare(a));
for (const id of ["source", "step", "outcome", "search"]) $(id).oninput = filter;
$("previous").onclick = () => showPage(start - PAGE);
$("next").onclick = () => showPage(start + PAGE);
$("list").onkeydown = (event) => {
  const next = { ArrowDown: event.target.nextSibling, ArrowUp: event.target.previousSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.focus();
  next.click();
};
filter();
