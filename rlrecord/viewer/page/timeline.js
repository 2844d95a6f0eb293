// The stretch of time that a player's charts show. They share it, so a step is at the same place in each.

import { chartCanvas, drawCountAxis, Scale } from "./canvas.js";
import { element } from "./dom.js";

/** Pixels beside a chart's steps: on the left for its labels, and on the right for the mark of its ending. */
const [LEFT, RIGHT] = [44, 16];
const ZOOM = 4;
const FEWEST_STEPS = 16;

export class Timeline {
  /** @type {Set<{node: HTMLElement, redraw: () => void, line: HTMLElement}>} */
  #charts = new Set();

  /**
   * @param {import("./cursor.js").Cursor} cursor
   * @param {number | null} [zoomedSteps] How many steps are in view, if not all.
   */
  constructor(cursor, zoomedSteps) {
    this.cursor = cursor;
    this.allSteps = cursor.last - cursor.first + 1;
    /** The first step in view, and how many are. */
    [this.first, this.steps] = [cursor.first, zoomedSteps ?? this.allSteps];
    cursor.follow((step) => () => this.#keepInView(step));
  }

  get zoomedSteps() {
    return this.canZoomOut ? this.steps : null;
  }

  get canZoomIn() {
    return this.steps > FEWEST_STEPS;
  }

  get canZoomOut() {
    return this.steps < this.allSteps;
  }

  /** Shows fewer steps around the cursor for a `direction` of 1, and more for -1. */
  zoom(/** @type {number} */ direction) {
    this.steps = Math.min(this.allSteps, Math.max(FEWEST_STEPS, Math.ceil(this.steps / ZOOM ** direction)));
    this.#centreOn(this.cursor.step);
    this.cursor.refresh();
  }

  /**
   * A chart over time. It shows the cursor, and a click or a drag on it moves the cursor.
   * @param {string} label For screen readers.
   * @param {(surface: import("./canvas.js").Surface, x: Scale) => void} draw
   * @returns {{node: HTMLElement, redraw: () => void}}
   */
  chart(label, draw) {
    const edges = () => [this.first - 0.5, this.first + this.steps - 0.5];
    const canvas = chartCanvas(label, (surface) => draw(surface, new Scale(edges(), [LEFT, surface.width - RIGHT])));
    const line = element("div.cursor-line");
    const seek = (/** @type {PointerEvent} */ event) => {
      if (!area.hasPointerCapture(event.pointerId)) return;
      const { left, width } = area.getBoundingClientRect();
      const offset = Math.floor(((event.clientX - left) / width) * this.steps);
      this.cursor.seek(this.first + Math.max(0, Math.min(this.steps - 1, offset)));
    };
    const grab = (/** @type {PointerEvent} */ event) => {
      if (event.button !== 0) return;
      area.setPointerCapture(event.pointerId);
      this.cursor.pause();
      seek(event);
    };
    const area = element("div.scrub-area", { onpointerdown: grab, onpointermove: seek }, line);
    area.style.inset = `0 ${RIGHT}px 0 ${LEFT}px`;
    const chart = { node: element("div.over-time", {}, canvas.node, area), redraw: canvas.redraw, line };
    this.#charts.add(chart);
    return chart;
  }

  /** The numbers of the steps, to stand below the charts. */
  axis() {
    return element("div.time-axis", {}, this.chart("Steps", drawCountAxis).node);
  }

  #keepInView(/** @type {number} */ step) {
    if (step < this.first || step >= this.first + this.steps) this.#centreOn(step);
    for (const chart of this.#charts) {
      if (chart.node.isConnected) chart.line.style.left = `${(100 * (step - this.first + 0.5)) / this.steps}%`;
      else this.#charts.delete(chart);
    }
  }

  #centreOn(/** @type {number} */ step) {
    const latest = this.cursor.last - this.steps + 1;
    this.first = Math.max(this.cursor.first, Math.min(latest, step - Math.floor(this.steps / 2)));
    for (const chart of this.#charts) chart.redraw();
  }
}
