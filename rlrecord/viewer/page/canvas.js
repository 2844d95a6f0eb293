// What all charts share: a canvas that stays sharp and in the theme's colours, scales, and axes.

import { element } from "./dom.js";
import { tickLabel } from "./text.js";

/**
 * @typedef {object} Surface What a chart draws on. Lengths are in CSS pixels.
 * @property {CanvasRenderingContext2D} pen
 * @property {number} width
 * @property {number} height
 * @property {(name: string) => string} colour A colour of theme.css, such as `"muted"`.
 */

/** @type {Map<string, string>} The theme's colours that have been looked up. */
const colours = new Map();

function colour(/** @type {string} */ name) {
  if (!colours.has(name)) colours.set(name, getComputedStyle(document.body).getPropertyValue(`--${name}`));
  return colours.get(name);
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  colours.clear();
  for (const canvas of document.querySelectorAll("canvas")) canvas.dispatchEvent(new Event("redraw"));
});

/**
 * A canvas that CSS sizes. It is drawn again when its size or the theme changes.
 * @param {string} label What it shows, for screen readers.
 * @param {(surface: Surface) => void} draw
 * @returns {{node: HTMLCanvasElement, redraw: () => void}}
 */
export function chartCanvas(label, draw) {
  const node = element("canvas.chart", { role: "img", "aria-label": label, onredraw: redraw });
  // Asking the node for its size or its style in mid-step would make the browser lay the page out each time.
  let [width, height, font] = [0, 0, ""];
  new ResizeObserver(([{ contentRect }]) => {
    ({ width, height } = contentRect);
    font = `11px ${getComputedStyle(node).fontFamily}`;
    redraw();
  }).observe(node);

  function redraw() {
    if (!width || !height) return;
    node.width = Math.round(width * devicePixelRatio);
    node.height = Math.round(height * devicePixelRatio);
    const pen = node.getContext("2d");
    pen.scale(node.width / width, node.height / height);
    Object.assign(pen, { font, lineJoin: "round", textBaseline: "middle" });
    draw({ pen, width, height, colour });
  }
  return { node, redraw };
}

/** Maps the values from `low` to `high` onto the pixels from `start` to `end`. */
export class Scale {
  constructor(/** @type {number[]} */ [low, high], /** @type {number[]} */ [start, end]) {
    if (!(low <= high)) [low, high] = [0, 1];
    const padding = low === high ? Math.abs(low) / 2 || 1 : 0;
    Object.assign(this, { low: low - padding, high: high + padding, start, end });
  }

  pixel(/** @type {number} */ value) {
    return this.start + ((value - this.low) / (this.high - this.low)) * (this.end - this.start);
  }

  /** Round values, which are at least `spacing` pixels and `leastStep` apart. */
  ticks(/** @type {number} */ spacing, leastStep = 0) {
    const rough = Math.max(((this.high - this.low) * spacing) / Math.abs(this.end - this.start), leastStep);
    const power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    const first = Math.ceil(this.low / step);
    return Array.from({ length: Math.floor(this.high / step) - first + 1 }, (_, index) => (first + index) * step);
  }
}

/** The least and the greatest finite number in any of the lists. */
export function extent(/** @type {Iterable<number | string | null>[]} */ ...lists) {
  let [low, high] = [Infinity, -Infinity];
  for (const list of lists) {
    for (const item of list) {
      const value = Number(item ?? NaN);
      if (!Number.isFinite(value)) continue;
      if (value < low) low = value;
      if (value > high) high = value;
    }
  }
  return [low, high];
}

/** Horizontal grid lines across `x` at these values of `y`, with their labels on the left. */
export function drawValueAxis(/** @type {Surface} */ { pen, colour }, x, y, /** @type {number[]} */ ticks) {
  pen.textAlign = "right";
  for (const tick of ticks) {
    const level = Math.round(y.pixel(tick));
    pen.fillStyle = colour("grid");
    pen.fillRect(x.start, level, x.end - x.start, 1);
    pen.fillStyle = colour("muted");
    pen.fillText(tickLabel(tick), x.start - 7, level, x.start - 8);
  }
}

/** The whole numbers of `x`, labelled along the bottom edge. */
export function drawCountAxis(/** @type {Surface} */ { pen, width, height, colour }, /** @type {Scale} */ x) {
  Object.assign(pen, { textAlign: "center", fillStyle: colour("muted") });
  for (const tick of x.ticks(56, 1)) {
    const label = tickLabel(tick);
    pen.fillText(label, Math.min(x.pixel(tick), width - pen.measureText(label).width / 2), height - 8);
  }
}
