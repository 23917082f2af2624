// Follows the address, polls the server, and draws the view.

import { ClusterView } from "./cluster.js";
import { h, printable, update } from "./dom.js";
import { JobView } from "./job.js";
import { signIn } from "./sign-in.js";
import { forgetTokens, holdsTokens, isToken, keepToken } from "./tokens.js";

const POLL_MS = 2000;
const HIDDEN_POLL_MS = 30_000;
// A slow answer means a busy server, whose first duty is to page.
const REST_FACTOR = 4;
const NARROWEST = 260;
const THEMES = ["auto", "light", "dark"];

const main = document.querySelector("main");
const root = document.documentElement;
let view, problem, heardAt, timer;
let round = 0;

function readAddress() {
  const [path, query] = location.hash.slice(1).split("?");
  const [, job, incident] = path.match(/^\/jobs\/(\w[\w.-]*)(?:\/incidents\/([^/]+))?\/?$/) ?? [];
  const token = new URLSearchParams(query).get("token");
  if (token !== null) {
    if (isToken(token)) keepToken(token, job);
    history.replaceState(null, "", `#${path}`);
  }
  return { job, incident };
}

function follow() {
  const { job, incident } = readAddress();
  if (!job || job !== view?.id) {
    view = job ? new JobView(job, { draw, poll }) : new ClusterView({ poll });
    problem = heardAt = null;
  }
  view.incident = incident;
  draw();
  poll();
}

async function poll() {
  const [own, began] = [++round, performance.now()];
  clearTimeout(timer);
  const failure = await view.load().then(
    () => null,
    (error) => error,
  );
  if (own !== round) return;
  problem = failure;
  if (!failure) heardAt = new Date();
  const pause = document.hidden ? HIDDEN_POLL_MS : POLL_MS;
  const rest = Math.min(HIDDEN_POLL_MS, REST_FACTOR * (performance.now() - began));
  if (failure?.status !== 401) timer = setTimeout(poll, Math.max(pause, rest));
  draw();
}

function setTheme(theme) {
  root.dataset.theme = THEMES.includes(theme) ? theme : "auto";
}

function nextTheme() {
  setTheme(THEMES[(THEMES.indexOf(root.dataset.theme) + 1) % THEMES.length]);
  draw();
  localStorage.setItem("stallwatch.theme", root.dataset.theme);
}

function signOut() {
  forgetTokens();
  view = null;
  follow();
}

const masthead = () => [
  h("a.brand", { href: "#/" }, h("img", { src: "static/icon.svg", alt: "" }), "stallwatch"),
  h("span.muted.pulse", {}, heardAt && (problem ? "○ not live" : "● live")),
  h("button", { onclick: nextTheme }, `Theme: ${root.dataset.theme}`),
  holdsTokens() && h("button", { onclick: signOut }, "Sign out"),
];

function warning() {
  const reason = problem.status
    ? `The server says: ${problem.message}.`
    : "The server does not answer. A job's own server ends with the job.";
  const age = heardAt ? ` This is how things stood at ${heardAt.toLocaleTimeString()}.` : "";
  return h("p.warning", { role: "alert" }, reason + age);
}

function draw() {
  const isDenied = problem?.status === 401 || (!heardAt && [403, 404].includes(problem?.status));
  const title = printable(heardAt && !isDenied ? `${view.title()} · stallwatch` : "stallwatch");
  if (title !== document.title) {
    document.title = document.querySelector("#announcer").textContent = title;
  }
  update(document.querySelector("header"), masthead());
  if (isDenied) update(main, [signIn(problem, view.id, poll)]);
  else
    update(main, [
      problem && warning(),
      heardAt ? view.draw(Math.max(NARROWEST, main.clientWidth)) : null,
    ]);
}

try {
  setTheme(localStorage.getItem("stallwatch.theme"));
} catch {
  setTheme("auto");
}
addEventListener("hashchange", () => {
  follow();
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
});
addEventListener("resize", draw);
document.addEventListener("visibilitychange", () => document.hidden || poll());
follow();
