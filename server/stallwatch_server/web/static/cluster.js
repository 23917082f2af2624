// All jobs, the worst first.

import { request } from "./api.js";
import { h } from "./dom.js";
import { incidentLink, incidentTable, jobLink, section, stateBadge, table } from "./parts.js";
import { counted, duration, hours, number } from "./words.js";

function jobCell(job) {
  const others = [job.name !== job.id && job.name, job.scheduler_id, job.partition];
  return [
    h("a", { href: jobLink(job.id) }, job.id),
    h("div.muted.small", {}, others.filter(Boolean).join(" · ")),
  ];
}

const causeCell = (job) =>
  job.incidents.map((incident) =>
    h(
      "div",
      {},
      h("a", { href: incidentLink(incident) }, incident.cause),
      incident.severity === "notice" && h("span.muted", {}, " (a notice)"),
    ),
  );

const ranksCell = ({ watched, world_size: size }) =>
  (watched === size ? "" : `${number(watched)} of `) + number(size);

function stalledCell(job) {
  const seconds = job.incidents[0]?.stalled_seconds;
  return seconds ? duration(seconds) : "";
}

const COLUMNS = [
  ["Job", jobCell],
  ["State", (job) => stateBadge(job.state)],
  ["Cause", causeCell],
  ["User", (job) => job.user],
  ["Ranks", ranksCell, "figure"],
  ["Steps", (job) => number(job.steps), "figure"],
  ["Stalled", stalledCell, "figure"],
  [
    "Rank-hours wasted",
    (job) => job.incidents.length > 0 && hours(job.wasted_rank_hours),
    "figure",
  ],
];

const tile = (value, label, isBad = false) =>
  h(`div.tile.${isBad ? "page" : ""}`, {}, h("strong", {}, value), " ", label);

export class ClusterView {
  #page;
  #overview;
  #search = "";

  constructor(page) {
    this.#page = page;
  }

  async load() {
    const search = this.#search;
    const overview = await request(`overview?${new URLSearchParams({ search })}`);
    if (search === this.#search || !this.#overview) this.#overview = overview;
    if (overview.only_job) location.replace(jobLink(overview.only_job));
  }

  title() {
    const { stalled } = this.#overview.states;
    return stalled ? `${number(stalled)} stalled` : "Jobs";
  }

  draw() {
    const { states, idle_ranks: idle, wasted_rank_hours: wasted, pages, complete } = this.#overview;
    const { stalled = 0, running = 0 } = states;
    const tally = Object.entries(states).map(([state, count]) => `${number(count)} ${state}`);
    return [
      h("h1.unseen", {}, "All jobs"),
      h(
        "div.tiles",
        { key: "tiles" },
        tile(number(stalled), `${stalled === 1 ? "job" : "jobs"} stalled`, stalled > 0),
        tile(number(idle), `${idle === 1 ? "rank stands" : "ranks stand"} still`, idle > 0),
        tile(hours(wasted), "rank-hours wasted"),
        tile(number(running), `${running === 1 ? "job" : "jobs"} running`),
      ),
      !complete && h("p.warning", {}, "The database is unavailable, so the past is missing."),
      section("jobs", "Jobs, the worst first", tally.join(", "), this.#jobs(tally.length > 0)),
      pages.length > 0 &&
        section("pages", "Latest pages", "", incidentTable(pages, ["Job", (page) => page.job_id])),
    ];
  }

  #jobs(hasJobs) {
    if (!hasJobs) {
      const command = `stallwatch run --server ${new URL(".", location).href} -- COMMAND`;
      return h("p", {}, "No job is being watched. Start one with ", h("code", {}, command));
    }
    const { jobs, found } = this.#overview;
    const label = "Filter by job, user, partition, state or cause";
    const oninput = (event) => {
      this.#search = event.target.value;
      this.#page.poll();
    };
    const kind = (job) => job.incidents[0]?.severity;
    return [
      h("input", {
        type: "search",
        "aria-label": label,
        placeholder: label,
        maxlength: 200,
        oninput,
      }),
      found
        ? table("Jobs", COLUMNS, jobs, { key: (job) => job.id, kind })
        : h("p", {}, "No job matches."),
      found > jobs.length &&
        h("p.muted", {}, `${counted(found - jobs.length, "more job")}. Filter to find one.`),
    ];
  }
}
