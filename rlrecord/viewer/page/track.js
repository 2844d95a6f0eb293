// A chart over an episode's time, under a line with its values at the cursor.

import { drawValueAxis, extent, Scale } from "./canvas.js";
import { element, fill, footnote, message, number, tinted } from "./dom.js";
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
   * @param {import("./episode_view.js").EpisodeView} view
   * @param {object} options
   * @param {string} options.title
   * @param {Layer[]} options.layers
   * @param {string[]} [options.choices] The texts of the values, if those are indices.
   * @param {boolean} [options.fromZero]
   * @param {string} [options.hint] How to read it.
   * @param {string[]} [options.notes]
   */
  constructor(view, { title, layers, choices, fromZero = false, hint, notes = [] }) {
    Object.assign(this, { view, title, layers, choices, fromZero });
    this.readings = layers.filter((layer) => layer.values).map((layer) => ({ layer, value: element("b") }));
    const readings = this.readings.map(({ layer, value }) => {
      const key = tinted(element(layer.dashed ? "i.key.dashed" : "i.key"), layer.colour);
      return element("span.reading", {}, ...(layer.label ? [key, layer.label] : []), value);
    });
    this.chart = view.timeline.chart(`${title} over time`, (surface, x) => this.#draw(surface, x));
    const heading = element("h3", {}, title, hint && element("span.muted", {}, hint));
    const header = element("header", {}, heading, ...readings);
    this.node = element("section.track", {}, header, this.chart.node, this.#failure, footnote(notes));
    if (choices) {
      const height = Math.min(12 * choices.length, 108);
      this.node.style.setProperty("--track-height", `${Math.max(36, height)}px`);
      this.node.style.flexGrow = Math.min(1, choices.length / 6);
    }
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
    for (const twin of this.#twins()) twin.chart.redraw();
    if (this.#tick !== null) this.read(this.#tick);
  }

  fail(/** @type {Error} */ error) {
    fill(this.#failure, message("error", error.message));
  }

  /** It, and the same track of the episode beside it. They share a scale, so that their heights can be compared. */
  #twins() {
    return this.view.tracks.filter(({ title }) => title === this.title);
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
    const layers = this.#twins().flatMap((twin) => twin.layers);
    const lists = layers.flatMap(({ values, lows, highs }) => (values ? [values] : [lows, highs]));
    const range = extent(...lists, this.fromZero ? [0] : []);
    const y = new Scale(range, [surface.height - 7, 8]);
    const ticks = y.ticks(Math.max(15, surface.height / 6));
    drawValueAxis(surface, x, y, ticks.length > 1 ? ticks : y.ticks(11));
    return y;
  }

  #drawChoiceAxis({ pen, height, colour }, /** @type {Scale} */ x) {
    const y = new Scale([-0.5, this.choices.length - 0.5], [0, height]);
    pen.textAlign = "right";
    for (let choice = 0; choice < this.choices.length; choice += Math.ceil((12 * this.choices.length) / height)) {
      pen.fillStyle = colour("grid");
      pen.fillRect(x.start, Math.round(y.pixel(choice)) - 1, x.end - x.start, 1);
      pen.fillStyle = colour("muted");
      pen.fillText(printable(this.choices[choice]), x.start - 7, Math.max(6, y.pixel(choice)), x.start - 8);
    }
    return y;
  }
}
