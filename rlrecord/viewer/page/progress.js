// A chart of the overview: each series' mean with its spread, over a dot for each selected episode.

import { go } from "./address.js";
import { chartCanvas, drawCountAxis, drawValueAxis, extent, Scale } from "./canvas.js";
import { element, facts, fill, tinted } from "./dom.js";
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
    fill(this.#caption, panel.x_label === "iteration" ? "mean of each iteration" : "in the order of recording");
    this.#canvas.node.ariaLabel = `${panel.name} by ${panel.x_label}. The table has the same episodes.`;
    this.#point(undefined);
    this.#canvas.redraw();
  }

  #draw(/** @type {import("./canvas.js").Surface} */ surface) {
    const { legend, answer: { table } } = this.overview;
    const column = this.overview.columns.get(this.panel.name);
    const isShown = legend.looks.map((_, series) => legend.isShown(series));
    const values = column.values.map((value, row) => (isShown[table.series[row]] ? Number(value ?? NaN) : NaN));
    const curves = this.panel.curves.filter((curve) => isShown[curve.series]);
    const x = new Scale(extent(...curves.map((curve) => curve.x)), [48, surface.width - 12]);
    // A shared page has the curves of more episodes than its table.
    const range = extent(values, ...curves.flatMap(({ low, y, high }) => [low, y, high]));
    const y = new Scale(range, [surface.height - 24, 8]);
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
    const colours = legend.looks.map((look) => surface.colour(look.colour));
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
      pen.setLineDash(legend.looks[curve.series].dashes);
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
    const { legend, answer: { table, series } } = this.overview;
    const [index, value] = [table.series[dot.row], this.overview.columns.get(this.panel.name).values[dot.row]];
    const label = series.length > 1 ? series[index].label : "Open this episode";
    const heading = element("b", {}, legend.swatch(index), label);
    const place = [[this.panel.name, rounded(value)], [this.panel.x_label, rounded(table.x[dot.row])]];
    fill(this.#tip, heading, facts(place));
    for (const node of [tinted(this.#ring, legend.looks[index].colour), this.#tip]) {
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
