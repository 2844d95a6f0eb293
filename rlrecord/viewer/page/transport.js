// The controls of the time cursor: play, step, scrub, speed and zoom, by pointer and by keyboard.

import { element, fill, icon, iconButton } from "./dom.js";
import { rounded } from "./text.js";

/** In steps a second. */
const SPEEDS = [1, 2, 5, 10, 30, 60, 300, 1200];

/** A speed at which an episode of so many steps can be followed. */
export const speedFor = (/** @type {number} */ steps) => (steps <= 20 ? 2 : steps <= 100 ? 10 : 30);

/**
 * @param {import("./timeline.js").Timeline} timeline
 * @param {AbortSignal} closed Ends the listening for keys.
 * @returns {HTMLElement}
 */
export function transport(timeline, closed) {
  const { cursor } = timeline;
  const jump = (/** @type {number} */ step) => {
    cursor.pause();
    cursor.seek(step);
  };
  const play = element("button.play", { title: "Play or pause (Space)", onclick: () => cursor.toggle() });
  const slider = element("input.scrubber", {
    type: "range",
    min: cursor.first,
    max: cursor.last,
    "aria-label": "Step",
    oninput: () => jump(slider.valueAsNumber),
  });
  const step = element("b.step");
  const position = element("span.position", {}, "step ", step, ` / ${rounded(cursor.last)}`);
  position.style.minWidth = `${6 + 2 * rounded(cursor.last).length}ch`; // So that the slider stays still.
  const speed = element(
    "select",
    { "aria-label": "Speed", onchange: () => cursor.setSpeed(Number(speed.value)) },
    ...SPEEDS.map((value) => element("option", { value }, `${rounded(value)} steps/s`)),
  );
  speed.value = cursor.speed;
  const zoomOut = iconButton("minus", "Zoom out in time (-)", () => timeline.zoom(-1));
  const zoomIn = iconButton("plus", "Zoom in on time (+)", () => timeline.zoom(1));

  const showPlaying = () => {
    const label = cursor.playing ? "Pause" : "Play";
    // An icon that is replaced between the press and the release would lose the click.
    if (play.ariaLabel !== label) fill(play, icon(cursor.playing ? "pause" : "play")).ariaLabel = label;
  };
  showPlaying();
  cursor.addEventListener("change", showPlaying);
  cursor.follow((shown) => () => {
    fill(step, rounded(shown));
    if (!slider.matches(":active")) slider.value = shown;
    slider.style.setProperty("--done", (shown - cursor.first) / (cursor.last - cursor.first || 1));
    [zoomOut.disabled, zoomIn.disabled] = [!timeline.canZoomOut, !timeline.canZoomIn];
  });

  /** @type {Map<string, (event: KeyboardEvent) => void>} */
  const keys = new Map([
    [" ", () => cursor.toggle()],
    ["ArrowLeft", (event) => cursor.stepBy(event.shiftKey ? -10 : -1)],
    ["ArrowRight", (event) => cursor.stepBy(event.shiftKey ? 10 : 1)],
    ["Home", () => jump(cursor.first)],
    ["End", () => jump(cursor.last)],
    ["+", () => timeline.zoom(1)],
    ["-", () => timeline.zoom(-1)],
  ]);
  const onKey = (/** @type {KeyboardEvent} */ event) => {
    const usesTheKey = event.key === " " ? "button, summary, select, input:not(.scrubber)" : "input[type=search]";
    if (!keys.has(event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.matches(usesTheKey)) return;
    event.preventDefault();
    keys.get(event.key)(event);
  };
  addEventListener("keydown", onKey, { signal: closed });
  // A button that kept the focus after a click would take the next Space. One that a key pressed has no `detail`.
  addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur(), { signal: closed });

  return element(
    "div.transport",
    { role: "group", "aria-label": "Time" },
    iconButton("previous", "Previous step (←)", () => cursor.stepBy(-1)),
    play,
    iconButton("next", "Next step (→)", () => cursor.stepBy(1)),
    position,
    slider,
    speed,
    element("span.zoom", {}, zoomOut, zoomIn),
  );
}
