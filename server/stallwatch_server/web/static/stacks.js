// Equal stacks merged across ranks, the suspects' first.

import { h } from "./dom.js";
import { lookHere, section } from "./parts.js";
import { counted, nameRanks } from "./words.js";

const OPENED = 2;

const frame = ({ where, function: name, user }) =>
  h(`li.${user ? "own" : "muted"}`, {}, h("span", {}, name), " ", h("span", {}, where));

function stack({ ranks, thread, count, doing, bystander, frames }, index, blamed) {
  const who = nameRanks(ranks);
  return h(
    "details",
    { key: `${who} ${thread}`, open: index < OPENED && !bystander },
    h(
      "summary",
      {},
      h("strong", {}, who),
      `, ${thread}${count > 1 ? ` ×${count}` : ""}${doing ? `: ${doing}` : ""}`,
      !bystander && ranks.every((rank) => blamed.has(rank)) && lookHere(),
    ),
    frames.length
      ? h("ol.frames.code", {}, frames.map(frame))
      : h("p.muted", {}, "No stack could be read."),
  );
}

export function stacks(all, blamed) {
  const draw = (some) => some.map((one, index) => stack(one, index, blamed));
  const idle = all.filter((one) => one.bystander);
  return (
    all.length > 0 &&
    section(
      "stacks",
      "Stacks",
      "the suspect's first; innermost frame on top, the job's own code in bold",
      draw(all.filter((one) => !one.bystander)),
      idle.length > 0 &&
        h(
          "details.bystanders",
          { key: "bystanders" },
          h("summary.muted", {}, counted(idle.length, "idle bystander")),
          draw(idle),
        ),
    )
  );
}
