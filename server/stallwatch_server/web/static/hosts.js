// Hosts by the pages that they may have caused.

import { incidentLink, link, term } from "./address.js";
import { h } from "./dom.js";
import { pageTitle, silencedTag, table } from "./parts.js";
import { SumView } from "./sums.js";
import { counted, moment, number } from "./words.js";

const PERIOD = { route: "hosts", unit: "day", spans: [1, 7, 30, 90], usual: 30 };

const incidentsOf = (host, kind = "") => link("/incidents", { q: term("host", host.host), kind });

const hostCell = (host) => [
  h("a", { href: incidentsOf(host) }, host.host),
  host.is_repeat_offender && [" ", h("span.tag", {}, "repeat offender")],
  host.is_silenced && silencedTag(),
];

function gpuCell(host) {
  const faults = host.gpu_faults;
  return (
    faults && [
      h("a", { href: incidentsOf(host, "gpu_fault") }, counted(faults.count, "GPU fault")),
      h(
        "div.small",
        {},
        h("a.muted", { href: incidentLink(faults.latest) }, faults.latest.summary),
      ),
    ]
  );
}

export class HostsView extends SumView {
  constructor(page) {
    super(page, PERIOD);
  }

  title = () => "Hosts";

  draw(_, { params }) {
    const { hosts, kinds, reader } = this.answer;
    const causes = (host) =>
      Object.entries(host.kinds ?? {}).map(([kind, count]) =>
        h(
          "div",
          {},
          h("a", { href: incidentsOf(host, kind) }, `${count} × ${kinds[kind] ?? kind}`),
        ),
      );
    const silence = ({ host }) => h("a", { href: link("/silences", { host }) }, "Silence");
    const columns = [
      ["Host", hostCell, "lead"],
      ["Suspect pages", (host) => number(host.suspect ?? 0), "figure"],
      ["Proven faults", (host) => number(host.faults ?? 0), "figure"],
      ["Jobs", (host) => host.jobs && number(host.jobs), "figure"],
      ["All pages", causes, "whole"],
      ["GPUs", gpuCell, "whole"],
      ["Last", (host) => moment(host.last_at ?? host.gpu_faults.latest.opened_at), "unbroken"],
      ...(reader.may_manage ? [["Action", silence, "plain"]] : []),
    ];
    const kind = (host) => host.is_repeat_offender && "page";
    return [
      pageTitle(
        "Hosts",
        "the most suspect first; faults of code and data do not count against a host",
        this.periodChooser(params),
      ),
      hosts.length
        ? table("Hosts", columns, hosts, { key: (host) => host.host, kind })
        : h("p.empty", {}, "No page has blamed a host in this time."),
    ];
  }
}
