// The one time cursor, which everything in a player follows.
//
// A move has two halves. First each follower loads what it needs. Then all of them draw at once, the step's number
// among them. So nothing is ever on screen under the number of another step, however slow the server is.

/**
 * @typedef {(step: number, ahead: number[]) => (() => void) | Promise<() => void>} Follower
 * Loads what a step needs, and returns the function that draws it. `ahead` has the steps that are likely to be next.
 */

/** Screens show about this many frames a second, so faster play leaves steps out. */
const FRAME_RATE = 60;
const AHEAD_WHILE_PLAYING = 24;
const AHEAD_WHILE_STEPPING = 3;

/** It sends `"change"` when its step, its speed or whether it plays has changed. */
export class Cursor extends EventTarget {
  /** The step on screen. */
  step = -1;
  playing = false;
  /** @type {Follower[]} */
  #followers = [];
  /** The step that was asked for last, which may still be loading. */
  #wanted = 0;
  #direction = 0;
  #loading = false;
  #outdated = false;
  #animation = 0;

  /**
   * @param {number} first
   * @param {number} last
   * @param {number} speed In steps a second.
   */
  constructor(first, last, speed) {
    super();
    Object.assign(this, { first, last, speed });
  }

  follow(/** @type {Follower} */ follower) {
    this.#followers.push(follower);
  }

  /** Goes to a step. Of those that are asked for while one is loading, only the last is shown. */
  seek(/** @type {number} */ step, direction = 0) {
    this.#wanted = Math.max(this.first, Math.min(this.last, Math.round(step)));
    this.#direction = direction;
    return this.refresh();
  }

  /** Pauses, and goes so many steps forward or back. */
  stepBy(/** @type {number} */ steps) {
    this.pause();
    this.seek(this.#wanted + steps, steps);
  }

  /** Has every follower draw again. */
  async refresh() {
    this.#outdated = true;
    if (this.#loading) return;
    this.#loading = true;
    try {
      while (this.#outdated) {
        this.#outdated = false;
        const [step, ahead] = [this.#wanted, this.#stepsAhead()];
        const draws = await Promise.all(this.#followers.map((follower) => follower(step, ahead)));
        this.step = step;
        for (const draw of draws) draw();
        this.#announce();
      }
    } finally {
      this.#loading = false;
    }
  }

  setSpeed(/** @type {number} */ speed) {
    this.speed = speed;
    this.#announce();
  }

  toggle() {
    if (this.playing) this.pause();
    else this.play();
  }

  play() {
    this.playing = true;
    this.seek(this.#wanted === this.last ? this.first : this.#wanted, this.#stride());
    let due = performance.now() + this.#interval();
    const tick = (/** @type {number} */ now) => {
      this.#animation = requestAnimationFrame(tick);
      if (this.#loading || now < due) return;
      if (this.#wanted === this.last) return this.pause();
      // A short delay is made up for, but after a long one the play goes on without rushing.
      due = Math.max(due, now - 100) + this.#interval();
      this.seek(this.#wanted + this.#stride(), this.#stride());
    };
    this.#animation = requestAnimationFrame(tick);
    this.#announce();
  }

  pause() {
    cancelAnimationFrame(this.#animation);
    this.playing = false;
    this.#announce();
  }

  #stride() {
    return Math.ceil(this.speed / FRAME_RATE);
  }

  /** Milliseconds between two moves. */
  #interval() {
    return (1000 * this.#stride()) / this.speed;
  }

  #stepsAhead() {
    const length = this.playing ? AHEAD_WHILE_PLAYING : AHEAD_WHILE_STEPPING;
    const steps = Array.from({ length }, (_, index) => this.#wanted + (index + 1) * this.#direction);
    return steps.filter((step) => step !== this.#wanted && step >= this.first && step <= this.last);
  }

  #announce() {
    this.dispatchEvent(new Event("change"));
  }
}
