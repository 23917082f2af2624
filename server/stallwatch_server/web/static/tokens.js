// The tokens that this browser holds for this server: a general one, and one for each job.

const STORED_AS = "stallwatch.tokens";
const KEPT = 50;
const GENERAL = "";

// Used alone where the browser refuses storage.
let held = new Map();

function load() {
  try {
    held = new Map(JSON.parse(localStorage.getItem(STORED_AS) ?? JSON.stringify([...held])));
  } catch {}
  return held;
}

function save() {
  try {
    localStorage.setItem(STORED_AS, JSON.stringify([...held].slice(-KEPT)));
  } catch {}
}

export const isToken = (text) => /^[\x20-\x7e]+$/.test(text);

export const holdsTokens = () => load().size > 0;

export function keepToken(token, job = GENERAL) {
  load().delete(job);
  held.set(job, token);
  save();
}

/** Those to try, best first. The list of jobs falls back on the latest job's token. */
export function tokensFor(job) {
  load();
  const own = job ? held.get(job) : [...held.values()].at(-1);
  return [...new Set([held.get(GENERAL), own].filter(Boolean))];
}

export function forgetToken(token) {
  held = new Map([...load()].filter(([, each]) => each !== token));
  save();
}

export function forgetTokens() {
  held.clear();
  save();
}
