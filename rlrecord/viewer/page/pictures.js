// An episode's frames: what the env rendered, and the images among the observations.

import { element, fill, footnote } from "./dom.js";
import { lastAtMost } from "./episode.js";
import { rounded } from "./text.js";

/** In pixels, as in player.css: between two layers, and the height of a layer's name. */
const [GAP, CAPTION] = [8, 18];

/** @returns {import("./player.js").Panel} */
export function renderPanel(/** @type {import("./episode.js").Episode} */ episode) {
  const { width, height, ticks } = episode.renders;
  const picture = { name: "Rendered", width, height, layers: [""], legend: null, notes: [] };
  const ageOf = (index, tick) => ageText(ticks[index], tick);
  return picturePanel(picture, (tick) => lastAtMost(ticks, tick), (index) => episode.render(index), ageOf);
}

/** @returns {import("./player.js").Panel} */
export function imagePanel(/** @type {import("./episode.js").Lane} */ lane, imageIndex, namesAgent) {
  const image = lane.images[imageIndex];
  const positionAt = (/** @type {number} */ tick) => {
    const { position } = lane.at(tick);
    return position === lane.length && !image.has_last ? position - 1 : (position ?? -1);
  };
  const picture = { ...image, name: namesAgent ? `${image.name} of ${lane.name}` : image.name };
  const ageOf = (position, tick) => {
    return position === lane.length ? "after the last action" : ageText(lane.ticks[position], tick);
  };
  return picturePanel(picture, positionAt, (position) => lane.frame(imageIndex, position), ageOf);
}

function ageText(/** @type {number} */ takenAt, /** @type {number} */ tick) {
  return takenAt !== tick && `from step ${rounded(takenAt)}`;
}

/**
 * @param {any} picture As one of a lane's `images`.
 * @param {(tick: number) => number} indexAt Which frame to show at a tick, or -1 for none.
 * @param {(index: number) => Promise<CanvasImageSource>} loadFrame
 * @param {(index: number, tick: number) => string | false} ageOf What to say of a frame that is not from this tick.
 */
function picturePanel({ name, width, height, layers, legend, notes }, indexAt, loadFrame, ageOf) {
  // A canvas has the frame's own pixels, and CSS enlarges it.
  const canvases = layers.map((layer) => {
    return element("canvas.frame", { width, height, role: "img", "aria-label": `${name} ${layer}`.trim() });
  });
  const captions = layers.map((layer) => layers.length > 1 && element("figcaption", { title: layer }, layer));
  const box = element("div.layers", {}, ...canvases.map((canvas, at) => element("figure", {}, canvas, captions[at])));
  new ResizeObserver(() => fit(box, width, height, layers.length)).observe(box);
  box.classList.toggle("cells", legend !== null);
  const age = element("span.age");
  const size = element("span.muted", {}, `${width} × ${height}`);
  const header = element("header", {}, element("h3", {}, name), size, age);
  const node = element("section.card.picture", {}, header, box, legend && colourKey(legend), footnote(notes));

  async function load(/** @type {number} */ tick, /** @type {number[]} */ ahead) {
    const index = indexAt(tick);
    const loading = index < 0 ? null : loadFrame(index);
    for (const later of ahead.map(indexAt)) if (later >= 0) loadFrame(later);
    const frame = await loading;
    return () => {
      fill(age, frame ? ageOf(index, tick) : "none at this step");
      for (const [layer, canvas] of canvases.entries()) {
        const pen = canvas.getContext("2d");
        pen.clearRect(0, 0, width, height);
        if (frame) pen.drawImage(frame, -layer * width, 0);
      }
    };
  }
  return { node, load };
}

/** Arranges a picture's layers in the grid that shows them largest. */
function fit(/** @type {HTMLElement} */ box, width, height, /** @type {number} */ count) {
  let best = { columns: count, scale: 0 };
  for (let columns = count; columns >= 1; columns--) {
    const rows = Math.ceil(count / columns);
    if (columns > Math.ceil(count / rows)) continue; // Fewer columns need no more rows, and are more even.
    const roomAcross = (box.clientWidth + GAP) / columns - GAP;
    const roomDown = (box.clientHeight + GAP) / rows - GAP - (count > 1 ? CAPTION : 0);
    let scale = Math.min(roomAcross / width, roomDown / height) * devicePixelRatio;
    // A whole number gives all pixels one size, and is worth a somewhat smaller picture.
    if (Math.floor(scale) > 0.75 * scale) scale = Math.floor(scale);
    if (scale > best.scale) best = { columns, scale };
  }
  box.style.gridTemplateColumns = `repeat(${best.columns}, ${(width * best.scale) / devicePixelRatio}px)`;
  box.style.setProperty("--cell", `${best.scale / devicePixelRatio}px`);
  box.classList.toggle("large", best.scale / devicePixelRatio >= 12);
  // Shrinking without smoothing would drop thin lines.
  box.classList.toggle("shrunk", best.scale < 1);
}

function colourKey(/** @type {[string, string][]} */ legend) {
  const entries = legend.map(([text, colour]) => {
    const sample = element("i.swatch");
    sample.style.backgroundColor = colour;
    return element("span", {}, sample, text);
  });
  return element("div.legend", {}, ...entries);
}
