// An episode's data: who was doing what at a step, and its blocks and frames, which are loaded as they are needed.
//
// The cursor's steps are the ticks of the env's clock. A lane counts its own steps in positions.

import { RecentCache } from "./cache.js";
import { loadImage, loadInfos, loadRender, loadSteps } from "./source.js";

/** How many are kept of each picture's frames, and of each lane's blocks. */
const [FRAMES_KEPT, BLOCKS_KEPT] = [64, 16];

/** The index of the last item that is at most `value` in a rising list, or -1. */
export function lastAtMost(/** @type {number[]} */ rising, /** @type {number} */ value) {
  let [low, high] = [0, rising.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (rising[middle] <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

/**
 * @typedef {object} Moment What a lane was doing at a tick.
 * @property {"absent" | "acts" | "waits" | "missing" | "ended"} state Absent until it joins, and missing in a gap.
 * @property {number | null} position Its newest position, unless it is absent or missing.
 */

/** One of the `lanes` of `api/episode/KEY`, with all of its fields. */
export class Lane {
  #blocks = new RecentCache(BLOCKS_KEPT);

  constructor(/** @type {string} */ key, /** @type {number} */ index, /** @type {any} */ answer) {
    Object.assign(this, answer, { key, index });
    this.name = answer.agent ?? `agent ${index}`;
    /** What to call the sum of its rewards. */
    this.returnName = answer.complete ? "return" : "partial return";
    /** The positions that do not follow on from the one before. */
    this.breaks = new Set(answer.gaps.map((gap) => gap.position));
    this.frames = answer.images.map(() => new RecentCache(FRAMES_KEPT));
  }

  /** @returns {Moment} */
  at(/** @type {number} */ tick) {
    const position = lastAtMost(this.ticks, tick);
    if (position === this.length) return { state: "ended", position };
    if (this.ticks[position] === tick) return { state: "acts", position };
    if (this.breaks.has(position + 1)) return { state: "missing", position: null };
    return position < 0 ? { state: "absent", position: null } : { state: "waits", position };
  }

  /** The block of steps with this position. The position after the last step is in the last block. */
  steps(/** @type {number} */ position) {
    const block = Math.floor(Math.min(position, this.length - 1) / this.steps_per_block);
    return this.#blocks.get(`steps ${block}`, () => loadSteps(this.key, this.index, block));
  }

  infos(/** @type {number} */ position) {
    const block = Math.floor(Math.min(position, this.length - 1) / this.infos_per_block);
    return this.#blocks.get(`infos ${block}`, () => loadInfos(this.key, this.index, block));
  }

  frame(/** @type {number} */ image, /** @type {number} */ position) {
    return this.frames[image].get(String(position), () => loadImage(this.key, this.index, image, position));
  }
}

/** The answer `api/episode/KEY`, with all of its fields. */
export class Episode {
  #renders = new RecentCache(FRAMES_KEPT);

  constructor(/** @type {any} */ answer) {
    Object.assign(this, answer);
    /** @type {Lane[]} */
    this.lanes = answer.lanes.map((lane, index) => new Lane(answer.key, index, lane));
  }

  /** Whether a run that is going on may add to it. */
  get mayGrow() {
    return this.lanes.some((lane) => !lane.complete);
  }

  /** Text that changes when it has grown, or has a new note. */
  get extent() {
    return JSON.stringify([this.lanes.map((lane) => [lane.length, lane.end]), this.renders?.ticks.length, this.notes]);
  }

  render(/** @type {number} */ index) {
    return this.#renders.get(String(index), () => loadRender(this.key, index));
  }
}
