// One job: the verdict, and then the evidence for it.

import { request } from "./api.js";
import { charts } from "./charts.js";
import { h } from "./dom.js";
import { RankGrid } from "./grid.js";
import { histories } from "./histories.js";
import { facts, incidentTable, section, stateBadge } from "./parts.js";
import { stacks } from "./stacks.js";
import { allClear, verdict, whyQuiet } from "./verdict.js";
import { counted, duration, moment, number } from "./words.js";

// The rank table of a large job is dear, so it is fetched less often than the verdict.
const RANKS_PER_SECOND = 1000;

const pagesFirst = (a, b) => (b.severity === "page") - (a.severity === "page");

function summary(job) {
  const age = job.checkpoint_age_seconds;
  return h(
    "div.summary",
    { key: "summary" },
    h("div.title", {}, h("h1", {}, job.id), stateBadge(job.state)),
    facts([
      ["Name", job.name !== job.id && job.name],
      ["User", job.user],
      ["Scheduler job", job.scheduler_id],
      ["Partition", job.partition],
      ["Attempt", job.attempt > 0 && job.attempt],
      ["Framework", job.frameworks.join(", ")],
      ["Steps", number(job.steps)],
      ["Usual step", job.step_seconds && duration(job.step_seconds)],
      ["Last checkpoint", age !== null && `${duration(age)} ago`],
      ["First seen", job.started_at && moment(job.started_at)],
    ]),
  );
}

export class JobView {
  /** The id of the incident that the address names. */
  incident;
  #page;
  #view;
  #details;
  #detailed = { at: 0, gist: "" };
  #grid;
  #refusal = "";

  constructor(id, page) {
    this.id = id;
    this.#page = page;
    this.#grid = new RankGrid(page.draw);
  }

  async load() {
    const view = await request(`jobs/${this.id}/view`, { job: this.id });
    const { state, attempt, watched } = view.job;
    const news = view.incidents.map((one) => [one.id, one.kind, one.ranks, one.resolved_at]);
    const gist = JSON.stringify([state, attempt, news]);
    const age = (performance.now() - this.#detailed.at) / 1000;
    if (gist !== this.#detailed.gist || age > watched / RANKS_PER_SECOND) {
      this.#details = await request(`jobs/${this.id}`, { job: this.id });
      this.#detailed = { at: performance.now(), gist };
    }
    this.#view = view;
  }

  title() {
    const [worst] = this.#open();
    return `${this.id}: ${worst ? worst.cause : this.#view.job.state}`;
  }

  #open() {
    return this.#view.incidents.filter((incident) => !incident.resolved_at).sort(pagesFirst);
  }

  /** Those that are open and the one that was asked for, or else what ended the job. */
  #featured() {
    const { job, incidents } = this.#view;
    const asked = incidents.filter((incident) => incident.id === this.incident);
    const shown = [...new Set([...this.#open(), ...asked])];
    const last = incidents.findLast((incident) => incident.severity === "page");
    return !shown.length && last && last.resolution !== "recovered" && last.attempt === job.attempt
      ? [last]
      : shown;
  }

  async #acknowledge(incident) {
    const path = `jobs/${this.id}/incidents/${incident.id}/ack`;
    this.#refusal = await request(path, { job: this.id, method: "POST" }).then(
      () => "",
      (error) => `While acknowledging: ${error.message}.`,
    );
    this.#page.poll();
  }

  draw(width) {
    const { job, incidents, undelivered, quiet, may_acknowledge: mayAcknowledge } = this.#view;
    const { ranks } = this.#details;
    const featured = this.#featured();
    const acknowledge = mayAcknowledge && ((incident) => this.#acknowledge(incident));
    // The rest of the page shows the present, so a past that the job has left marks no rank.
    const isPresent = (one) => one.resolution !== "recovered" && one.attempt === job.attempt;
    const blamed = new Set(featured.find(isPresent)?.ranks);
    const isLost = this.incident && !incidents.some((incident) => incident.id === this.incident);
    const warnings = [
      isLost && "The incident that this link names is no longer kept.",
      this.#refusal,
      ...undelivered.map((reason) => `Page not delivered: ${reason}`),
      ...job.not_watched.map((note) => `Not watched: ${note}`),
    ];
    const coverage = `${number(job.watched)} of ${counted(job.world_size, "rank")} watched`;
    return [
      summary(job),
      featured.map((incident) => verdict(incident, acknowledge)),
      quiet ? whyQuiet(quiet) : !featured.length && allClear(job),
      h(
        "div",
        { key: "warnings" },
        warnings.filter(Boolean).map((text) => h("p.warning", {}, text)),
      ),
      ranks.length > 0 &&
        section(
          "ranks",
          "Ranks",
          `${coverage} on ${counted(job.nodes, "node")}`,
          this.#grid.draw(ranks, this.#details.job.world_size, blamed, width),
        ),
      histories(this.#details.histories, blamed),
      charts(ranks, blamed, width),
      stacks(this.#view.stacks, blamed),
      incidents.length > 0 &&
        section(
          "incidents",
          "Incidents",
          "",
          incidentTable([...incidents].reverse(), ["Severity", (incident) => incident.severity]),
        ),
    ];
  }
}
