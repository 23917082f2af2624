// What the views that sum up a period have in common.

import { request } from "./api.js";
import { chooser } from "./search.js";
import { counted } from "./words.js";

export class SumView {
  answer;
  pollMs = 15_000;
  #page;
  #period;

  /** `period` has the `route` to ask, its `unit`, the `spans` to choose from and the `usual` one. */
  constructor(page, period) {
    [this.#page, this.#period] = [page, period];
  }

  #chosen(params) {
    const name = `${this.#period.unit}s`;
    return [name, params[name] ?? String(this.#period.usual)];
  }

  load = ({ params }) =>
    request(`overview/${this.#period.route}?${new URLSearchParams([this.#chosen(params)])}`);

  periodChooser(params) {
    const { spans, unit } = this.#period;
    const [name, value] = this.#chosen(params);
    const options = spans.map((span) => [String(span), `Last ${counted(span, unit)}`]);
    return chooser(this.#page, name, "Period", options, value);
  }
}
