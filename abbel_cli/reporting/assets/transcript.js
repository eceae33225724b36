// Draws one episode: its task, its turns, and the calls behind each turn.

const TURNS_AT_EACH_END = 25;
const TURNS_PER_PRESS = 100;
const RECENT_MESSAGES = 4;

const placeOf = ({ source, step }) => (step === "none" ? source : `step ${step} · ${source}`);
const nameOf = ({ index, member }) => `Task ${index}${member > 1 ? `, try ${member}` : ""}`;

// A prompt is stored as the start of an earlier call's, and then its own messages.
function promptOf(call, { calls, messages }) {
  const parts = [];
  for (let wanted = Infinity; call && wanted; call = calls[call.prompt[0]]) {
    const [, shared, own] = call.prompt;
    parts.push(own.slice(0, Math.max(wanted - shared, 0)));
    wanted = Math.min(wanted, shared);
  }
  return parts.reverse().flat().map((place) => messages[place]);
}

function messageView({ role, content, ...rest }) {
  const { facts, texts } = otherFields(rest);
  return make("div", "message", field(role ?? "message", asText(content ?? ""), { notes: facts }), texts);
}

// A button that puts the result of `reveal` in its own place.
function revealer(text, reveal) {
  const element = button("link more", () => {
    const views = reveal();
    element.replaceWith(...views);
    views[0].querySelector("button")?.focus({ preventScroll: true });
  }, text);
  return element;
}

function callView(call, stored) {
  const { kind, turn, prompt, reply, parsed, cut_off, ...rest } = call;
  const { facts, texts } = otherFields(rest);
  const [, thought, answer] = reply.match(/^([^]*<\/think>|\s*<think>[^]*|)([^]*)$/);
  const messages = promptOf(call, stored);
  const earlier = messages.slice(0, -RECENT_MESSAGES);
  const tags = [parsed === false && tag("failure", "not parsed"), cut_off && tag("error", "cut off")];
  return make(
    "div", "call",
    make("div", "facts", make("strong", "", `${kind} call`), tags, facts),
    earlier.length && revealer(`Show ${counted(earlier.length, "earlier message")}`, () => earlier.map(messageView)),
    messages.slice(-RECENT_MESSAGES).map(messageView),
    make("div", "reply", thought && field("thought", thought), field("reply", answer), texts),
  );
}

async function callsView(episode, number) {
  const stored = await callsOf(episode);
  if (!stored) return [make("p", "note", "This episode's calls were left out of the page; raise --transcript-mb.")];
  const calls = stored.calls.filter((call) => call.turn === number - 1);
  return calls.length ? calls.map((call) => callView(call, stored)) : [make("p", "muted", "This turn made no call.")];
}

function beliefField({ belief, belief_tokens, belief_correct, grade }, before, pattern) {
  const copy = button("link", () => navigator.clipboard.writeText(belief).then(() => (copy.textContent = "Copied")));
  copy.append("Copy");
  const verdict = belief_correct != null && (belief_correct ? tag("success", "matches") : tag("failure", "wrong"));
  const notes = [counted(belief_tokens ?? 0, "token"), grade != null && fact(["grade", grade]), verdict, copy];
  return field("belief", belief, { pattern, before, notes });
}

function turnView(episode, turns, number, { pattern, opened, onToggle }) {
  const turn = turns[number - 1];
  const { action, tag: tool, observation, valid, truth, calls = 0, slips = [], unfinished, ...more } = turn;
  const { belief, belief_tokens, belief_correct, grade, unparsed, ...rest } = more;
  const { facts, texts } = otherFields(rest);
  const problems = slips.map(([kind, cutOff]) => `${kind} ${cutOff ? "cut off" : "not parsed"}`);
  if (action != null && valid === false) problems.push("invalid action");
  if (unfinished) problems.push("unfinished");
  const passive = action == null && valid !== false && !unfinished;
  const before = turns.findLast((one, place) => place < number - 1 && one.belief != null)?.belief;

  const details = make("div", "calls");
  const isOpen = () => head.ariaExpanded === "true";
  async function setOpen(open) {
    head.ariaExpanded = String(open);
    const views = open ? await callsView(episode, number) : [];
    if (open === isOpen()) details.replaceChildren(...views);
  }
  const toggle = () => (setOpen(!isOpen()), onToggle(number, isOpen()));
  const head = button(
    "turn-head", toggle, make("strong", "", `Turn ${number}`), passive && tag("plain", "passive"),
    [...new Set(problems)].map((problem) => tag("error", problem)), facts, make("span", "opens", counted(calls, "call")),
  );
  const fields = make(
    "div", "fields",
    action != null && field("action", action, { pattern, notes: [tool !== "action" && tool && tag("plain", tool)] }),
    unparsed != null && field("reply without an action", unparsed, { pattern }),
    observation && field("observation", observation, { pattern }),
    belief != null && beliefField(turn, before, pattern),
    truth != null && field("truth", truth),
    texts,
  );
  fields.onclick = ({ target }) => {
    if (!isOpen() && !target.closest("button") && getSelection().isCollapsed) toggle();
  };
  setOpen(opened === number);
  return make("section", "turn", head, fields, details);
}

// Turns `first` to `last`. Of a long episode, only the wanted ones are drawn at once, with a button for each gap.
function turnViews(first, last, isWanted, draw) {
  const views = [];
  for (let number = first; number <= last; number++) {
    const start = number;
    if (isWanted(number)) {
      views.push(draw(number));
      continue;
    }
    while (number < last && !isWanted(number + 1)) number++;
    const end = number;
    const reveal = () => turnViews(start, end, (next) => next < start + TURNS_PER_PRESS, draw);
    views.push(revealer(`Show turns ${start}–${end}`, reveal));
  }
  return views;
}

async function episodeView(episode, options) {
  const { task, facts, cause, error, turns } = await turnsOf(episode);
  const { pattern, opened } = options;
  const numbers = (test) => turns.flatMap((turn, place) => (test(turn) ? [place + 1] : []));
  const found = numbers((turn) => pattern && turnHolds(turn, pattern)).slice(0, TURNS_AT_EACH_END);
  const wanted = new Set([opened, numbers((turn) => turn.belief_correct === false)[0], ...found]);
  const isWanted = (n) => n <= TURNS_AT_EACH_END || n > turns.length - TURNS_AT_EACH_END || wanted.has(n);
  return make(
    "article", "episode",
    make("h3", "", `${nameOf(episode)} · ${placeOf(episode)}`, tag(episode.outcome, episode.outcome)),
    make("p", "facts", [["end", episode.end], ...facts].map(fact)),
    cause && make("p", "note cause", cause),
    error && field("error", error, { pattern }),
    make("div", "fields task", task.map(([name, text]) => field(name, text, { pattern }))),
    turnViews(1, turns.length, isWanted, (number) => turnView(episode, turns, number, options)),
  );
}
