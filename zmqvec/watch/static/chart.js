// A chart of values over time, with the values under the pointer.

import { div, element, show, span } from "./dom.js";
import { clock, compact, precise } from "./format.js";

const MARGIN = { left: 46, right: 8, top: 8, bottom: 22 };
const TICK_SECONDS = [15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200];
const LEAST_SECONDS = 60;

export class Chart {
  #box;
  #data = null;
  #pointerX = null;

  constructor(box) {
    this.#box = box;
    const point = (x) => {
      this.#pointerX = x;
      this.#draw();
    };
    box.addEventListener("pointermove", (event) => point(event.clientX - box.getBoundingClientRect().left));
    box.addEventListener("pointerleave", () => point(null));
    new ResizeObserver(() => this.#draw()).observe(box);
  }

  /**
   * `ages` are in seconds, oldest first. Each of `series` has a `label`, a `colour` class, and for each age
   * one of `values` or null. They are `stacked` as areas, or else lines. Without a series, `empty` is shown.
   */
  show(data) {
    this.#data = data;
    this.#draw();
  }

  #draw() {
    if (!this.#data) return;
    const { ages, series, stacked, empty } = this.#data;
    if (!series.length) {
      show(this.#box, div("empty", empty));
      return;
    }
    const [width, height] = [this.#box.clientWidth, this.#box.clientHeight];
    const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
    const tops = stacked ? stack(series) : series.map((each) => each.values);
    const levels = ticks([...(stacked ? [0] : []), ...tops.flat().filter((value) => value !== null)]);
    const seconds = Math.max(LEAST_SECONDS, ages[0]);
    const x = (age) => right - (age / seconds) * (right - MARGIN.left);
    const y = (value) => bottom - ((value - levels[0]) / (levels.at(-1) - levels[0])) * (bottom - MARGIN.top);
    const points = (values) =>
      values.flatMap((value, at) => (value === null ? [] : [[x(ages[at]), y(value)]]));

    const grid = levels.flatMap((level) => [
      element("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y(level), y2: y(level) }),
      element("text", { x: MARGIN.left - 8, y: y(level) + 4, "text-anchor": "end" }, precise(level)),
    ]);
    const times = timeTicks(seconds, width).map((age) =>
      element("text", { x: x(age), y: height - 4, "text-anchor": age ? "middle" : "end" }, ago(age)),
    );
    const shapes = series.flatMap(({ colour }, number) => {
      const line = points(tops[number]);
      const floor = stacked && points(tops[number - 1] ?? ages.map(() => 0)).reverse();
      const [cx, cy] = line.at(-1);
      return [
        stacked && element("path", { class: `area ${colour}`, d: `${path([...line, ...floor])}Z` }),
        element("path", { class: `line ${colour}`, d: path(line) }),
        !stacked && element("circle", { class: colour, cx, cy, r: 3.5 }),
      ];
    });
    shapes.reverse(); // Where a client takes no steps, the line of the one below it must show.
    const at = this.#pointed(x);
    const cursor = at === null ? null : x(ages[at]);
    const rule =
      at !== null && element("line", { class: "cursor", x1: cursor, x2: cursor, y1: 0, y2: bottom });
    const label = series.map((each) => `${each.label}: ${compact(latest(each.values))}`).join(", ");
    show(
      this.#box,
      element("svg", { width, height, role: "img", "aria-label": label }, grid, times, shapes, rule),
      at !== null && readout(series, at, ages[at], cursor > width / 2 ? "left" : "right"),
    );
  }

  /** Returns the index of the time with a value that is nearest to the pointer, or null. */
  #pointed(x) {
    if (this.#pointerX === null) return null;
    const { ages, series } = this.#data;
    const distance = (at) => Math.abs(x(ages[at]) - this.#pointerX);
    return [...ages.keys()]
      .filter((at) => series.some((each) => each.values[at] !== null))
      .reduce((best, at) => (distance(at) < distance(best) ? at : best));
  }
}

export const latest = (values) => values.findLast((value) => value !== null);

const path = (points) => `M${points.map(([x, y]) => `${x.toFixed(1)} ${y.toFixed(1)}`).join("L")}`;

function readout(series, at, age, side) {
  const rows = series.map(({ label, colour, values }) =>
    div("row", span(`swatch ${colour}`), span("name", label), element("b", {}, precise(values[at]))),
  );
  return div(`readout ${side}`, div("note", clock(age)), rows.reverse());
}

function stack(series) {
  let tops = [];
  return series.map(({ values }) => {
    tops = values.map((value, at) => value + (tops[at] ?? 0));
    return tops;
  });
}

/** Returns a few round numbers that enclose the values. */
function ticks(values) {
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const rough = Math.max((most - least) / 4, Math.abs(most) / 200) || 1;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * ([1, 2, 2.5, 5].find((factor) => factor * unit >= rough) ?? 10);
  const first = Math.floor(least / step);
  const count = Math.max(1, Math.ceil(most / step) - first);
  return Array.from({ length: count + 1 }, (_, index) => (first + index) * step);
}

function timeTicks(seconds, width) {
  const step = TICK_SECONDS.find((each) => seconds / each <= width / 90) ?? seconds;
  return Array.from({ length: Math.floor(seconds / step) + 1 }, (_, index) => index * step);
}

function ago(seconds) {
  if (!seconds) return "now";
  if (seconds % 60) return `−${Math.round(seconds)} s`;
  return seconds % 3600 ? `−${seconds / 60} min` : `−${seconds / 3600} h`;
}
