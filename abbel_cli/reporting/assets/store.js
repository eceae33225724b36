// The page's episodes: their index, their compressed packs, and the search through them.

const groups = JSON.parse($("index").textContent).map((group) => ({ ...group, step: String(group.step ?? "none") }));
let packCount = 0;

const episodes = groups.flatMap(({ source, step, packs }) => {
  const listed = packs.flatMap((entries) => {
    const pack = packCount++;
    return entries.map((entry, place) => Object.assign(entry, { source, step, pack, place }));
  });
  listed.sort((a, b) => a.index - b.index);
  listed.forEach((episode, place) => {
    const previous = listed[place - 1];
    episode.member = previous?.index === episode.index ? previous.member + 1 : 1;
    // Made of names rather than positions, so that a link outlives a rewritten report.
    episode.id = [source, step, episode.index, episode.member].join("/");
  });
  return listed;
});
const episodeById = new Map(episodes.map((episode) => [episode.id, episode]));

async function unpack(id) {
  const encoded = $(id).textContent;
  if (!encoded) return null;
  const bytes = Uint8Array.fromBase64?.(encoded) ?? Uint8Array.from(atob(encoded), (c) => c.charCodeAt(0));
  const { readable, writable } = new DecompressionStream("deflate");
  const writer = writable.getWriter(); // Twice as fast as piping a Blob through it.
  writer.write(bytes);
  writer.close();
  return new Response(readable).json();
}

const turnsOf = async ({ pack, place }) => (await unpack(`turns-${pack}`))[place];
const callsOf = async ({ pack, place }) => (await unpack(`calls-${pack}`))?.[place];

let allTurns = null;
const unpackAll = () => (allTurns ??= Promise.all(Array.from({ length: packCount }, (_, n) => unpack(`turns-${n}`))));

const holds = (text, pattern) => text != null && pattern.test(text);
const turnHolds = ({ action, observation, belief, unparsed }, pattern) =>
  holds(action, pattern) || holds(observation, pattern) || holds(belief, pattern) || holds(unparsed, pattern);
const episodeHolds = ({ task, error, turns }, pattern) =>
  task.some(([, text]) => holds(text, pattern)) || holds(error, pattern) || turns.some((one) => turnHolds(one, pattern));

// "#12" asks for episode 12 alone. Any other query is plain text, in either case.
const isNumberQuery = (query) => /^#\d+$/.test(query);
const patternOf = (query) =>
  query && !isNumberQuery(query) ? new RegExp(query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i") : null;

// The episodes that have this number, then those that hold this text.
async function search(pool, query) {
  const hasNumber = (episode) => String(episode.index) === query.replace(/^#/, "");
  const pattern = patternOf(query);
  if (!pattern) return query ? pool.filter(hasNumber) : pool;
  const packs = await unpackAll();
  const holdsText = (episode) => !hasNumber(episode) && episodeHolds(packs[episode.pack][episode.place], pattern);
  return [...pool.filter(hasNumber), ...pool.filter(holdsText)];
}

// The episode of `pool` that played the same task as `episode`, and is otherwise the most like `like`.
function sameTask(episode, pool, like = episode) {
  const likeness = (other) =>
    8 * (other.source === like.source) + 4 * (other.step === like.step) +
    2 * (other.index === episode.index) + (other.member === like.member);
  return pool.filter((other) => other.task === episode.task).sort((a, b) => likeness(b) - likeness(a))[0];
}
