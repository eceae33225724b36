// The views, the filters and the list. All their state lies in the address, after the #.

const PAGE = 50;
const TYPING_PAUSE_MS = 120;
const FILTERS = ["source", "step", "outcome", "end", "has"];
const byNumber = (a, b) => a.localeCompare(b, "en", { numeric: true });
const stateNow = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

let matches = [];
let current = null;
let beside = null;
let drawings = 0;

function remember(changes, replace) {
  const entries = Object.entries({ ...stateNow(), ...changes }).filter(([, value]) => value);
  const hash = `#${new URLSearchParams(entries)}`;
  if (hash !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", hash);
}

function go(changes, replace = false) {
  remember(changes, replace);
  return draw();
}

// Opens an episode. A comparison follows it to the new task.
function openEpisode(episode, changes = {}) {
  const rival = beside && episode && sameTask(episode, episodes.filter((other) => other !== episode), beside);
  return go({ view: "episodes", open: episode?.id, beside: rival?.id, turn: null, ...changes });
}

const fits = (item, state, names) => names.every((name) => !state[name] || [item[name]].flat().includes(state[name]));
const matching = (state) => search(episodes.filter((episode) => fits(episode, state, FILTERS)), state.q?.trim() ?? "");
const stepsOf = (state) => valuesOf(groups.filter((group) => fits(group, state, ["source"])), "step").sort(byNumber);
const valuesOf = (items, name) => [...new Set(items.flatMap((item) => item[name]))];

// Changes a filter, and stays with the open task wherever the new results have it.
async function setFilter(name, value) {
  const state = { ...stateNow(), [name]: value };
  if (!stepsOf(state).includes(state.step)) state.step = null;
  const pool = await matching(state);
  const kept = current && sameTask(current, pool);
  await openEpisode(kept, { [name]: value, step: state.step });
  if (current && !kept && ["source", "step"].includes(name)) notify("The task that was open is not among these.");
}

const notify = (text) => $("notices").append(make("p", "note", text));

function offer(id, options, chosen = "") {
  const missing = options.some(([value]) => value === chosen) ? [] : [[chosen, chosen]];
  $(id).replaceChildren(...[...options, ...missing].map(([value, text]) => new Option(text, value)));
  $(id).value = chosen;
}

function drawFilters(state) {
  for (const name of FILTERS) {
    const values = name === "step" ? stepsOf(state) : valuesOf(name === "source" ? groups : episodes, name);
    offer(name, [["", "any"], ...values.map((value) => [value, value])], state[name]);
  }
  if (!typing) $("search").value = state.q ?? "";
  const chosen = groups.filter((group) => fits(group, state, ["source", "step"]));
  const leftOut = chosen.reduce((sum, group) => sum + group.stored - group.packs.flat().length, 0);
  $("notices").replaceChildren();
  if (leftOut) notify(`Left out of this page, and not searched: ${counted(leftOut, "episode")}. Raise --transcript-mb.`);
  if (state.open && !episodeById.has(state.open)) notify("The linked episode is not in this page.");
}

function listEntry(episode) {
  const read = () => openEpisode(episode).then(() => $("list").checkVisibility() || $("reader").focus());
  const ending = episode.end === "finished" ? counted(episode.turns, "turn") : episode.end;
  const element = button(
    "", () => ($("episodes").classList.remove("listing"), read()),
    make("span", "", make("span", "muted", `#${episode.index} `), episode.title), tag(episode.outcome, episode.outcome),
    make("small", "", placeOf(episode)), make("small", "", ending),
  );
  element.tabIndex = episode === current ? 0 : -1;
  if (episode === current) element.ariaCurrent = "true";
  return element;
}

const pageStart = () => Math.floor(Math.max(matches.indexOf(current), 0) / PAGE) * PAGE;

function drawList() {
  const [start, hadFocus] = [pageStart(), $("list").contains(document.activeElement)];
  const page = matches.slice(start, start + PAGE);
  $("list").replaceChildren(...page.map(listEntry));
  const range = `${start + 1}–${start + page.length} of ${matches.length.toLocaleString("en")}`;
  $("count").textContent = page.length ? range : "0 episodes";
  $("previous").disabled = start === 0;
  $("next").disabled = start + PAGE >= matches.length;
  const chosen = $("list").querySelector("[aria-current]");
  if ($("list").scrollHeight > $("list").clientHeight) chosen?.scrollIntoView({ block: "nearest" });
  if (hadFocus) chosen?.focus();
}

// Offers the task's other tries here, and one episode of it from every other source and step.
function drawRivals() {
  const others = episodes.filter((other) => other.task === current?.task && other !== current);
  const rivals = [...Map.groupBy(others, placeOf).values()].flatMap((found) => {
    const tries = found.filter((other) => other.index === current.index || other === beside);
    return tries.length ? tries : found.slice(0, 1);
  });
  const options = rivals.map((rival) => [rival.id, `${placeOf(rival)} · ${nameOf(rival)} · ${rival.outcome}`]);
  offer("beside", [["", rivals.length ? "nothing" : "no other episode of this task"], ...options], beside?.id);
}

async function draw() {
  const [state, drawing] = [stateNow(), ++drawings];
  const views = [...document.querySelectorAll("main > section")];
  const view = views.find((one) => one.id === state.view) ?? views[0];
  for (const one of views) one.hidden = one !== view;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.dataset.view === view.id ? "page" : null;
  if (view.id !== "episodes") return;
  drawFilters(state);
  view.ariaBusy = "true";
  const found = await matching(state);
  const pair = [episodeById.get(state.open) ?? found[0], episodeById.get(state.beside)];
  const onToggle = (number, isOpen) => remember({ open: current.id, turn: isOpen && number }, true);
  const options = { pattern: patternOf(state.q?.trim()), opened: Number(state.turn), onToggle };
  const articles = await Promise.all(pair.filter(Boolean).map((episode) => episodeView(episode, options)));
  if (drawing !== drawings) return;
  [matches, current, beside] = [found, ...pair];
  drawList();
  drawRivals();
  $("transcript").replaceChildren(...articles);
  if (!current) $("transcript").append(make("p", "muted", "No episode in this page fits these filters."));
  $("reader").scrollTop = 0;
  $("transcript").querySelector("[aria-expanded=true], mark")?.scrollIntoView({ block: "nearest" });
  view.ariaBusy = null;
}

function move(by) {
  const next = matches[matches.indexOf(current) + by];
  return next && stateNow().view === "episodes" ? openEpisode(next) : go({ view: "episodes" });
}

function moveStep(by) {
  const steps = valuesOf(groups.filter((group) => group.source === current?.source), "step").sort(byNumber);
  const step = steps[steps.indexOf(current?.step) + by];
  if (step) setFilter("step", step);
}

async function read() {
  $("episodes").classList.remove("listing");
  if (stateNow().view !== "episodes") await go({ view: "episodes" });
  $("reader").focus();
}

const KEYS = {
  j: () => move(1),
  k: () => move(-1),
  "]": () => moveStep(1),
  "[": () => moveStep(-1),
  t: read,
  "/": () => (go({ view: "episodes" }), $("search").focus()),
};
const LIST_KEYS = { ArrowDown: KEYS.j, ArrowUp: KEYS.k, Enter: read };

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const isTyping = event.target.matches("#search, select");
  const keys = isTyping ? {} : $("list").contains(event.target) ? { ...KEYS, ...LIST_KEYS } : KEYS;
  const action = event.target === $("search") && event.key === "Enter" ? read : keys[event.key];
  if (action) event.preventDefault();
  action?.();
};

let typing = null;
$("search").oninput = () => {
  clearTimeout(typing);
  $("episodes").classList.add("listing");
  typing = setTimeout(() => {
    typing = null;
    go({ q: $("search").value, open: null, beside: null, turn: null }, Boolean(stateNow().q && !stateNow().open));
  }, TYPING_PAUSE_MS);
};
$("search").onfocus = unpackAll;
for (const name of FILTERS) $(name).onchange = () => setFilter(name, $(name).value);
$("beside").onchange = () => go({ open: current.id, beside: $("beside").value });
$("previous").onclick = () => openEpisode(matches[pageStart() - PAGE]);
$("next").onclick = () => openEpisode(matches[pageStart() + PAGE]);
$("to-list").onclick = () => $("episodes").classList.add("listing");
$("skip").onclick = read;
for (const link of document.querySelectorAll("a[data-view]")) {
  link.href = `#view=${link.dataset.view}`;
  link.onclick = (event) => (event.preventDefault(), go({ view: link.dataset.view }), scrollTo(0, 0));
}
$("episodes").classList.toggle("listing", !stateNow().open);
onpopstate = draw;
draw();
