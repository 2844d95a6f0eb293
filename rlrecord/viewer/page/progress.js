// A chart of the overview: each series' mean with its spread, over a dot for each selected episode.

import { go } from "./address.js";
import { chartCanvas, drawCountAxis, drawValueAxis, extent, Scale } from "./canvas.js";
import { element, facts, fill, seriesColour, swatch, tinted } from "./dom.js";
import { rounded } from "./text.js";

export class ProgressChart {
  #canvas = chartCanvas("", (surface) => this.#draw(surface));
  #title = element("h3");
  #caption = element("span.muted");
  #ring = element("div.ring", { hidden: "" });
  #tip = element("div.tip", { hidden: "" });
  /** @type {{row: number, left: number, top: number}[]} The dots as they were last drawn. */
  #dots = [];

  /** @param {import("./overview.js").Overview} overview */
  constructor(overview) {
    this.overview = overview;
    const listeners = {
      onpointermove: (event) => this.#point(this.#nearestDot(event)),
      onpointerleave: () => this.#point(undefined),
      onclick: (event) => {
        const dot = this.#nearestDot(event);
        if (dot) go(overview.addressOf(dot.row));
      },
    };
    const plot = element("div.plot", listeners, this.#canvas.node, this.#ring, this.#tip);
    this.node = element("section.card.progress", {}, element("header", {}, this.#title, this.#caption), plot);
  }

  /**
   * @param {any} panel One of the `panels` of `api/overview`.
   * @param {number[]} rows The selected rows of its table.
   */
  show(panel, rows) {
    Object.assign(this, { panel, rows });
    fill(this.#title, panel.name);
    fill(this.#caption, `${panel.y_label}, by ${panel.x_label}`);
    this.#canvas.node.ariaLabel = `${panel.name} by ${panel.x_label}. The table has the same episodes.`;
    this.#point(undefined);
    this.#canvas.redraw();
  }

  #draw(/** @type {import("./canvas.js").Surface} */ surface) {
    const { table } = this.overview.answer;
    const column = this.overview.columns.get(this.panel.name);
    const values = column.values.map((value, row) => (table.x[row] === null ? NaN : Number(value ?? NaN)));
    const { curves } = this.panel;
    const x = new Scale(extent(...curves.map((curve) => curve.x)), [48, surface.width - 12]);
    const y = new Scale(extent(values), [surface.height - 24, 8]);
    drawValueAxis(surface, x, y, y.ticks(30));
    drawCountAxis(surface, x);

    // Dots of one colour that fall on the same two pixels are drawn once. Each spot has a bit for each colour.
    const spotsDown = Math.ceil(surface.height / 2);
    const taken = new Uint8Array(Math.ceil(surface.width / 2) * spotsDown);
    const selectedSeries = new Set();
    this.#dots = [];
    for (const row of this.rows) {
      if (!Number.isFinite(values[row])) continue;
      selectedSeries.add(table.series[row]);
      const left = x.pixel(table.x[row]);
      const top = y.pixel(values[row]);
      const spot = (left >> 1) * spotsDown + (top >> 1);
      const bit = 1 << table.series[row] % 8;
      if (!(taken[spot] & bit)) this.#dots.push({ row, left, top });
      taken[spot] |= bit;
    }
    const { pen } = surface;
    const colours = this.overview.answer.series.map((_, index) => surface.colour(seriesColour(index)));
    const isCrowded = this.#dots.length > 2000;
    pen.globalAlpha = isCrowded ? 0.16 : 0.35;
    for (const { row, left, top } of this.#dots) {
      pen.fillStyle = colours[table.series[row]];
      if (isCrowded) {
        pen.fillRect(left - 1, top - 1, 2, 2);
      } else {
        pen.beginPath();
        pen.arc(left, top, this.#dots.length > 200 ? 1.6 : 2.5, 0, 2 * Math.PI);
        pen.fill();
      }
    }
    for (const curve of curves) {
      pen.fillStyle = pen.strokeStyle = colours[curve.series];
      drawCurve(pen, x, y, curve, selectedSeries.has(curve.series));
    }
  }

  #nearestDot(/** @type {MouseEvent} */ { clientX, clientY }) {
    const box = this.#canvas.node.getBoundingClientRect();
    const [left, top] = [clientX - box.left, clientY - box.top];
    const distance = (dot) => (dot.left - left) ** 2 + (dot.top - top) ** 2;
    return this.#dots.reduce((nearest, dot) => (distance(dot) < distance(nearest) ? dot : nearest), this.#dots[0]);
  }

  /** Marks the dot that a click would open, and says which episode it is. */
  #point(dot) {
    this.#ring.hidden = this.#tip.hidden = !dot;
    if (!dot) return;
    const { table, series } = this.overview.answer;
    const [index, value] = [table.series[dot.row], this.overview.columns.get(this.panel.name).values[dot.row]];
    const heading = element("b", {}, swatch(index), series.length > 1 ? series[index].label : "Open this episode");
    const place = [[this.panel.name, rounded(value)], [this.panel.x_label, rounded(table.x[dot.row])]];
    fill(this.#tip, heading, facts(place));
    for (const node of [tinted(this.#ring, seriesColour(index)), this.#tip]) {
      Object.assign(node.style, { left: `${dot.left}px`, top: `${dot.top}px` });
    }
    this.#tip.classList.toggle("leftwards", dot.left > this.#canvas.node.clientWidth / 2);
  }
}

/** A series' mean, in the band between its percentiles. One that has no selected episode is only hinted at. */
function drawCurve(/** @type {CanvasRenderingContext2D} */ pen, x, y, curve, /** @type {boolean} */ isSelected) {
  const points = (/** @type {number[]} */ values) => {
    const all = values.map((value, index) => [x.pixel(curve.x[index]), y.pixel(Number(value ?? NaN))]);
    return all.filter(([, top]) => Number.isFinite(top));
  };
  const trace = (/** @type {number[][]} */ path) => {
    pen.beginPath();
    for (const point of path) pen.lineTo(...point);
  };
  pen.globalAlpha = isSelected ? 0.12 : 0;
  trace([...points(curve.low), ...points(curve.high).reverse()]);
  pen.fill();
  Object.assign(pen, { globalAlpha: isSelected ? 1 : 0.2, lineWidth: curve.x.length > 300 ? 1.25 : 2 });
  const means = points(curve.y);
  trace(means.length === 1 ? [-10, 10].map((shift) => [means[0][0] + shift, means[0][1]]) : means);
  pen.stroke();
}
