// Draws a lane's values over time. However many steps share a pixel, the least and the greatest are both drawn.

import { ICONS } from "./dom.js";
import { lastAtMost } from "./episode.js";

/**
 * @typedef {import("./canvas.js").Surface} Surface
 * @typedef {import("./canvas.js").Scale} Scale
 * @typedef {import("./episode.js").Lane} Lane
 * @typedef {(number | string | null | undefined)[]} Values One for each position. Text is NaN, infinite or a huge int.
 *
 * @typedef {object} Slot The steps at one column of pixels.
 * @property {number} left
 * @property {number} first
 * @property {number} last
 * @property {number} low
 * @property {number} high
 * @property {boolean} joins Whether it follows on from the slot before it.
 */

/** The positions of a lane that are in view, with one more on each side. The end is exclusive. */
export function positionsInView(/** @type {Lane} */ lane, /** @type {Scale} */ x) {
  return [Math.max(0, lastAtMost(lane.ticks, x.low)), Math.min(lane.length, lastAtMost(lane.ticks, x.high) + 2)];
}

/** How many pixels a tick has. */
export const tickWidth = (/** @type {Scale} */ x) => x.pixel(1) - x.pixel(0);

/** @returns {Slot[]} */
function slotsOf(/** @type {Lane} */ lane, /** @type {Values} */ values, /** @type {Scale} */ x) {
  const [slots, [start, end]] = [[], positionsInView(lane, x)];
  let slot = null;
  for (let position = start; position < end; position++) {
    const [value, left] = [Number(values[position] ?? NaN), x.pixel(lane.ticks[position])];
    if (lane.breaks.has(position) || !Number.isFinite(value)) slot = null;
    if (!Number.isFinite(value)) continue;
    if (slot && Math.floor(slot.left) === Math.floor(left)) {
      [slot.low, slot.high, slot.last] = [Math.min(slot.low, value), Math.max(slot.high, value), value];
    } else {
      slot = { left, first: value, last: value, low: value, high: value, joins: slot !== null };
      slots.push(slot);
    }
  }
  return slots;
}

/** A line through the values. With `holds`, each value stays until the next. */
export function drawLine({ pen }, /** @type {Scale} */ x, /** @type {Scale} */ y, { lane, values, holds, dashed }) {
  const slots = slotsOf(lane, values, x);
  Object.assign(pen, { lineWidth: tickWidth(x) < 2 ? 1.2 : 1.5, lineCap: "round" });
  pen.setLineDash(dashed ? [3, 4] : []);
  pen.beginPath();
  for (const [index, { left, first, last, low, high, joins }] of slots.entries()) {
    if (!joins) pen.moveTo(left - 0.5, y.pixel(first));
    else if (holds) pen.lineTo(left, y.pixel(slots[index - 1].last));
    for (const value of low === high ? [first] : [first, low, high, last]) pen.lineTo(left, y.pixel(value));
  }
  if (holds && slots.length) pen.lineTo(x.pixel(lane.ticks.at(-1)), y.pixel(slots.at(-1).last));
  pen.stroke();
  pen.setLineDash([]);
}

/** A bar from zero to each value. `place` is which of how many bars it is, where several lanes share a tick. */
export function drawBars(/** @type {Surface} */ surface, x, y, { lane, values, place: [at, of] }) {
  const [{ pen }, step, slots] = [surface, tickWidth(x), slotsOf(lane, values, x)];
  const bars = slots.filter(({ low, high }) => low !== 0 || high !== 0);
  const isThin = step < 6;
  // Many thin bars would be a slab, so they become a pale area under a line.
  const isSlab = isThin && bars.length > slots.length / 2;
  if (isSlab) drawLine(surface, x, y, { lane, values });
  pen.globalAlpha = isSlab ? 0.16 : 1;
  for (const { left, low, high } of bars) {
    const [top, bottom] = [y.pixel(Math.max(high, 0)), y.pixel(Math.min(low, 0))];
    const [start, end] = step < 1 ? [Math.floor(left), Math.floor(left) + 1] : [left - step / 2, left + step / 2];
    const width = isThin ? Math.round(end) - Math.round(start) : Math.min((step * 0.7) / of, 12);
    pen.fillRect(isThin ? Math.round(start) : left + (at - of / 2) * width, top, width, Math.max(1, bottom - top));
  }
  pen.globalAlpha = 1;
}

/** A pale band between `lows` and `highs`. */
export function drawBand({ pen }, /** @type {Scale} */ x, /** @type {Scale} */ y, { lane, lows, highs }) {
  const [lower, upper] = [slotsOf(lane, lows, x), slotsOf(lane, highs, x)];
  pen.beginPath();
  for (let index = 1; index < Math.min(lower.length, upper.length); index++) {
    if (!lower[index].joins) continue;
    pen.moveTo(lower[index - 1].left, y.pixel(lower[index - 1].low));
    pen.lineTo(lower[index].left, y.pixel(lower[index].low));
    pen.lineTo(upper[index].left, y.pixel(upper[index].high));
    pen.lineTo(upper[index - 1].left, y.pixel(upper[index - 1].high));
  }
  pen.globalAlpha = 0.2;
  pen.fill();
  pen.globalAlpha = 1;
}

/** A row for each choice, from the top down: shaded by its probability, with a mark where it was chosen. */
export function drawChoices({ pen }, /** @type {Scale} */ x, /** @type {Scale} */ y, { lane, values, probs }) {
  const [[start, end], step, rowHeight] = [positionsInView(lane, x), tickWidth(x), y.pixel(1) - y.pixel(0)];
  /** @type {Map<number, {width: number, shades: number[], chosen: Set<number>}>} By the column's left edge. */
  const columns = new Map();
  for (let position = start; position < end; position++) {
    const left = Math.round(x.pixel(lane.ticks[position] - 0.5));
    const width = Math.max(1, Math.round(x.pixel(lane.ticks[position] + 0.5)) - left);
    if (!columns.has(left)) columns.set(left, { width, shades: [], chosen: new Set() });
    const { shades, chosen } = columns.get(left);
    probs?.[position]?.forEach((share, choice) => (shades[choice] = Math.max(shades[choice] ?? 0, share)));
    if (values[position] != null) chosen.add(values[position]);
  }
  const markHeight = Math.max(1.5, Math.min(rowHeight * 0.45, 8));
  for (const [left, { width, shades, chosen }] of columns) {
    for (const [choice, share] of shades.entries()) {
      pen.globalAlpha = 0.45 * share || 0;
      pen.fillRect(left, y.pixel(choice - 0.5), width, rowHeight > 4 ? rowHeight - 1 : rowHeight);
    }
    pen.globalAlpha = 1;
    const inset = step > 5 ? Math.max(width * 0.15, (width - 28) / 2) : 0;
    for (const choice of chosen) {
      pen.fillRect(left + inset, y.pixel(choice) - markHeight / 2 - 0.5, width - 2 * inset, markHeight);
    }
  }
}

/** A line from top to bottom wherever a value is NaN or infinite, which no scale has a place for. */
export function drawNonFinite(/** @type {Surface} */ { pen, height, colour }, x, { lane, values }) {
  pen.fillStyle = colour("error");
  for (let [position, end] = positionsInView(lane, x); position < end; position++) {
    if (typeof values[position] !== "string" || Number.isFinite(Number(values[position]))) continue;
    pen.fillRect(Math.floor(x.pixel(lane.ticks[position])), 0, 1, height);
  }
}

/** The icon of how a lane ended, at its last tick and this height. */
export function drawEnding(/** @type {Surface} */ { pen, colour }, /** @type {Scale} */ x, lane, level) {
  if (lane.ticks.at(-1) < x.low || lane.ticks.at(-1) > x.high) return;
  const outline = new Path2D(ICONS[lane.end]);
  pen.save();
  pen.translate(x.pixel(lane.ticks.at(-1)) - (lane.end === "unfinished" ? 0 : 7), level - 7);
  pen.scale(14 / 16, 14 / 16);
  Object.assign(pen, { strokeStyle: colour(lane.end), fillStyle: colour(lane.end), lineWidth: 2, lineCap: "round" });
  pen.stroke(outline);
  pen.fill(outline);
  pen.restore();
}
