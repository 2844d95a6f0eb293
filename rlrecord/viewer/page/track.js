// A chart over an episode's time, under a line with its values at the cursor.

import { drawValueAxis, extent, Scale } from "./canvas.js";
import { element, fill, footnotes, message, number } from "./dom.js";
import { drawEnding, drawNonFinite } from "./marks.js";
import { NOTHING, printable } from "./text.js";

/**
 * @typedef {object} Layer One thing that a track draws.
 * @property {import("./episode.js").Lane} lane
 * @property {Function} draw One of marks.js, which is given the layer and may need more fields of it.
 * @property {string} colour Its name in theme.css.
 * @property {import("./marks.js").Values} [values] A layer that has them is read out at the cursor.
 * @property {string} [label]
 * @property {boolean} [holds] A value stays until the next, as a running sum does.
 */

export class Track {
  #tick = null;
  #failure = element("div");

  /**
   * @param {import("./timeline.js").Timeline} timeline
   * @param {object} options
   * @param {string} options.title
   * @param {Layer[]} options.layers
   * @param {string[]} [options.choices] The texts of the values, if those are indices.
   * @param {boolean} [options.fromZero]
   * @param {string} [options.hint] How to read it.
   * @param {string[]} [options.notes]
   */
  constructor(timeline, { title, layers, choices, fromZero = false, hint, notes = [] }) {
    Object.assign(this, { layers, choices, fromZero });
    this.readings = layers.filter((layer) => layer.values).map((layer) => ({ layer, value: element("b") }));
    const readings = this.readings.map(({ layer, value }) => {
      const key = element(layer.dashed ? "i.key.dashed" : "i.key");
      key.style.color = `var(--${layer.colour})`;
      return element("span.reading", {}, ...(layer.label ? [key, layer.label] : []), value);
    });
    this.chart = timeline.chart(`${title} over time`, (surface, x) => this.#draw(surface, x));
    const heading = element("h3", {}, title, hint && element("span.muted", {}, hint));
    const header = element("header", {}, heading, ...readings);
    this.node = element("section.track", {}, header, this.chart.node, this.#failure, ...footnotes(notes));
    if (choices) this.chart.node.style.height = `${Math.max(36, Math.min(12 * choices.length, 108))}px`;
  }

  /** Shows the values at a tick. */
  read(/** @type {number} */ tick) {
    this.#tick = tick;
    for (const { layer, value } of this.readings) {
      const { state, position } = layer.lane.at(tick);
      const held = layer.holds && position !== null ? Math.min(position, layer.lane.length - 1) : null;
      const found = layer.values[state === "acts" ? position : held];
      fill(value, this.choices ? (this.choices[found] ?? NOTHING) : number(found));
    }
  }

  /** Shows values that have been added to its layers. */
  update() {
    this.chart.redraw();
    if (this.#tick !== null) this.read(this.#tick);
  }

  fail(/** @type {Error} */ error) {
    fill(this.#failure, message("error", error.message));
  }

  #draw(/** @type {import("./canvas.js").Surface} */ surface, /** @type {Scale} */ x) {
    const { pen, height, colour } = surface;
    const y = this.choices ? this.#drawChoiceAxis(surface, x) : this.#drawNumberAxis(surface, x);
    pen.save();
    pen.beginPath();
    pen.rect(x.start, 0, x.end - x.start, height);
    pen.clip();
    for (const layer of this.layers) {
      pen.fillStyle = pen.strokeStyle = colour(layer.colour);
      layer.draw(surface, x, y, layer);
      if (layer.values) drawNonFinite(surface, x, layer);
    }
    pen.restore();
    for (const { lane, values, holds } of this.layers) if (holds) drawEnding(surface, x, lane, y.pixel(values.at(-1)));
  }

  #drawNumberAxis(surface, /** @type {Scale} */ x) {
    const lists = this.layers.flatMap(({ values, lows, highs }) => (values ? [values] : [lows, highs]));
    const range = extent(...lists, this.fromZero ? [0] : []);
    const y = new Scale(range, [surface.height - 6, 6]);
    const ticks = y.ticks(16);
    drawValueAxis(surface, x, y, ticks.length > 1 ? ticks : [y.low, y.high].map((end) => Number(end.toPrecision(3))));
    return y;
  }

  #drawChoiceAxis({ pen, height, colour }, /** @type {Scale} */ x) {
    const y = new Scale([-0.5, this.choices.length - 0.5], [0, height]);
    Object.assign(pen, { textAlign: "right", fillStyle: colour("muted") });
    for (let choice = 0; choice < this.choices.length; choice += Math.ceil((12 * this.choices.length) / height)) {
      pen.fillText(printable(this.choices[choice]), x.start - 7, Math.max(6, y.pixel(choice)), x.start - 8);
    }
    return y;
  }
}
