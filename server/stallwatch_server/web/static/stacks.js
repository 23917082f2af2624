// Equal stacks merged across ranks, the odd one first.

import { h } from "./dom.js";
import { lookHere, section } from "./parts.js";
import { nameRanks } from "./words.js";

const OPENED = 2;

const frame = ({ where, function: name, user }) =>
  h(`li.${user ? "own" : "muted"}`, {}, h("span", {}, name), " ", h("span", {}, where));

function stack({ ranks, thread, count, doing, frames }, index, blamed) {
  const who = nameRanks(ranks);
  return h(
    "details",
    { key: `${who} ${thread}`, open: index < OPENED },
    h(
      "summary",
      {},
      h("strong", {}, who),
      `, ${thread}${count > 1 ? ` ×${count}` : ""}${doing ? `: ${doing}` : ""}`,
      ranks.every((rank) => blamed.has(rank)) && lookHere(),
    ),
    frames.length
      ? h("ol.frames.code", {}, frames.map(frame))
      : h("p.muted", {}, "No stack could be read."),
  );
}

export const stacks = (all, blamed) =>
  all.length > 0 &&
  section(
    "stacks",
    "Stacks",
    "the odd one first; innermost frame on top, the job's own code in bold",
    all.map((one, index) => stack(one, index, blamed)),
  );
