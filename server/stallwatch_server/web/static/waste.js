// What incidents have cost, by cause, user and week.

import { link, term } from "./address.js";
import { h } from "./dom.js";
import { pageTitle, section, table } from "./parts.js";
import { SumView } from "./sums.js";
import { counted, day, hours, number } from "./words.js";

const PERIOD = { route: "waste", unit: "week", spans: [4, 12, 26, 52], usual: 12 };

/** `rows` are `[key, incidents, rank-hours]`. */
function sums(id, heading, remark, rows, name) {
  const most = Math.max(...rows.map((row) => row[2]));
  const bar = (row) =>
    h(
      "svg.meter",
      { "aria-hidden": "true" },
      h("rect.bar", { width: `${(100 * row[2]) / most}%`, height: "100%", rx: 2 }),
    );
  const columns = [
    [heading, (row) => [name(row[0]), bar(row)]],
    ["Incidents", (row) => number(row[1]), "figure"],
    ["Rank-hours", (row) => hours(row[2]), "figure"],
  ];
  const title = `By ${heading.toLowerCase()}`;
  return section(id, title, remark, table(title, columns, rows, { style: "slim" }));
}

export class WasteView extends SumView {
  constructor(page) {
    super(page, PERIOD);
  }

  title = () => "Waste";

  draw(_, { params }) {
    const { by_kind: byKind, by_user: byUser, by_week: byWeek, users, kinds } = this.answer;
    const cause = (kind) => h("a", { href: link("/incidents", { kind }) }, kinds[kind] ?? kind);
    const user = (name) =>
      name ? h("a", { href: link("/incidents", { q: term("user", name) }) }, name) : "unknown";
    const omitted =
      users > byUser.length && `${counted(users - byUser.length, "more user")} left out`;
    return [
      pageTitle(
        "Waste",
        `${hours(this.answer.rank_hours)} rank-hours lost to incidents`,
        this.periodChooser(params),
      ),
      byKind.length
        ? h(
            "div.columns",
            {},
            sums("by-cause", "Cause", "", byKind, cause),
            sums("by-user", "User", omitted, byUser, user),
            sums("by-week", "Week", "from Monday, in UTC", byWeek, day),
          )
        : h("p.empty", {}, "No incident has wasted anything in this time."),
    ];
  }
}
