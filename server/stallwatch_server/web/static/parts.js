// The pieces that both views are made of.

import { h } from "./dom.js";
import { duration, moment } from "./words.js";

const SIGNS = {
  stalled: "■",
  failed: "✕",
  unknown: "?",
  paused: "‖",
  starting: "○",
  running: "●",
  finished: "✓",
};

export const jobLink = (job) => `#/jobs/${encodeURIComponent(job)}`;

export const incidentLink = (incident) =>
  `${jobLink(incident.job_id)}/incidents/${encodeURIComponent(incident.id)}`;

export const stateBadge = (state) =>
  h(`span.badge.${state}`, {}, h("span", { "aria-hidden": "true" }, SIGNS[state]), " ", state);

export const lookHere = () => [" ", h("span.tag", {}, "look here")];

export const section = (id, title, remark, ...content) =>
  h(
    "section",
    { id, key: id, "aria-label": title },
    h("div.heading", {}, h("h2", {}, title), h("p.muted", {}, remark)),
    content,
  );

/** Lets a wide table scroll by itself, with the keyboard too. */
export const scrolling = (label, content) =>
  h("div.scrolling", { role: "group", "aria-label": label, tabindex: 0 }, content);

/** `columns` are `[heading, cell(item), class]`. */
export function table(label, columns, items, { key, kind } = {}) {
  const headings = columns.map(([name, , style = ""]) =>
    h(`th.${style === "code" ? "" : style}`, { scope: "col" }, name),
  );
  const rows = items.map((item) =>
    h(
      `tr.${kind?.(item) ?? ""}`,
      { key: key?.(item) },
      columns.map(([, cell, style = ""]) => h(`td.${style}`, {}, cell(item))),
    ),
  );
  return scrolling(
    label,
    h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, rows)),
  );
}

/** Pairs of a label and a value. Those without a value are left out. */
export const facts = (pairs) =>
  h(
    "dl.facts",
    {},
    pairs
      .filter(([, value]) => value || value === 0)
      .map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value))),
  );

function outcome(incident) {
  if (!incident.resolved_at) return h("strong", {}, "open");
  const seconds = (Date.parse(incident.resolved_at) - Date.parse(incident.opened_at)) / 1000;
  return `${incident.resolution ?? "resolved"} after ${duration(seconds)}`;
}

export const incidentTable = (incidents, ...more) =>
  table(
    "Incidents",
    [
      ["Opened", (incident) => moment(incident.opened_at), "unbroken"],
      ...more,
      ["Cause", (incident) => h("a", { href: incidentLink(incident) }, incident.cause)],
      ["Outcome", outcome],
    ],
    incidents,
    { key: (incident) => incident.id },
  );
