// The last collectives of each set of ranks, side by side.

import { h } from "./dom.js";
import { lookHere, scrolling, section } from "./parts.js";
import { counted, nameRanks, number } from "./words.js";

function cell(history, lane, index) {
  const operation = lane.operations[index];
  if (operation) {
    return h(
      "td",
      {},
      operation.what,
      " ",
      h("span.code.muted", {}, operation.where),
      operation.pending && [" ", h("span.tag.pending", {}, "not complete")],
    );
  }
  const isByOrder = history.pairing === "order";
  if (isByOrder && history.numbers[index] <= lane.submitted) return h("td.muted", {}, "not kept");
  const isAbsent = isByOrder || index === history.parts_at;
  return h("td.muted", {}, isAbsent && h("em", {}, "not submitted"));
}

function rows(history) {
  const { lanes, numbers, parts_at: parting } = history;
  const across = (style, text) =>
    h(`tr.${style}`, {}, h("td", { colspan: lanes.length + 1 }, text));
  return lanes[0].operations.map((_, index) => {
    const skipped = numbers[index] - numbers[index - 1] - 1;
    return [
      skipped > 0 && across("muted", `⋮ ${number(skipped)} more`),
      index === parting && across("parting", "▼ they part here"),
      h(
        `tr.${index === parting ? "parted" : ""}`,
        {},
        h("td.place", {}, numbers.length > 0 && number(numbers[index])),
        lanes.map((lane) => cell(history, lane, index)),
      ),
    ];
  });
}

function comparison(history, blamed) {
  const { group, size, pairing, lanes, ranks_omitted: omitted } = history;
  const heading = ({ ranks }) =>
    h(
      "th",
      { scope: "col" },
      nameRanks(ranks),
      ranks.every((rank) => blamed.has(rank)) && lookHere(),
    );
  const ending = (lane) =>
    h("td", {}, lane.waits_in ? `waits in ${lane.waits_in}` : "waits for no other rank");
  const isPlain = lanes.every((lane) => lane.operations.some((operation) => operation?.pending));
  const remarks = [
    `${counted(size, "rank")}, paired by ${pairing}`,
    history.parts_at === null && "no difference here",
    omitted > 0 && `${counted(omitted, "rank")} with other histories left out`,
  ];
  return [
    h("h3", {}, group, " ", h("span.muted", {}, remarks.filter(Boolean).join("; "))),
    scrolling(
      `Collectives of ${group}`,
      h(
        "table.history",
        {},
        h(
          "thead",
          {},
          h("tr", {}, h("td.place", {}, pairing === "order" && "#"), lanes.map(heading)),
        ),
        h("tbody", {}, rows(history)),
        !isPlain &&
          h("tfoot", {}, h("tr", {}, h("th.place", { scope: "row" }, "then"), lanes.map(ending))),
      ),
    ),
  ];
}

export const histories = (all, blamed) =>
  all.length > 0 &&
  section(
    "histories",
    "Last collectives",
    "as they were when the job last stood still",
    all.map((history) => comparison(history, blamed)),
  );
