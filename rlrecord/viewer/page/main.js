// Starts the page: shows the view that the address names, and keeps it up to date while a run goes on.

import { followAddress } from "./address.js";
import { fill, message } from "./dom.js";
import { EpisodeView } from "./episode_view.js";
import { showMasthead } from "./masthead.js";
import { Overview } from "./overview.js";
import { hasOverview, isPlayerOnly, isServed, loadFacts, loadVersion, start } from "./source.js";

/** Milliseconds between two looks for new steps. */
const POLL_INTERVAL = 1500;

const main = document.querySelector("main");
const messages = document.getElementById("messages");
/** It outlives its showing, so that coming back to it finds it as it was left. */
const overview = new Overview(showMasthead);
/** @type {Overview | EpisodeView | null} */
let view = null;
let problem = null;
/** Of the data at the last look. */
let lastVersion = null;

async function showView(/** @type {URLSearchParams} */ address) {
  const isFirst = view === null;
  view?.close();
  view = address.has("episode") ? new EpisodeView(overview) : overview;
  fill(main, view.node);
  // What had the focus is gone, and a screen reader should go on from the new view.
  if (!isFirst) main.focus({ preventScroll: true });
  await view.open(address);
  if (hasOverview && isFirst && view !== overview) await overview.refresh(); // For the masthead.
}

/** Says why the dataset cannot be followed, or with null that it can again. */
function showProblem(/** @type {string | null} */ text) {
  if (text !== problem) fill(messages, text && message("error", text));
  problem = text;
}

async function poll() {
  try {
    if (document.hidden) return;
    const { version, error } = await loadVersion();
    await view.catchUp(version);
    if (view !== overview && version !== lastVersion) showMasthead(await loadFacts());
    lastVersion = version;
    showProblem(error);
  } catch (error) {
    showProblem(error.message);
  } finally {
    setTimeout(poll, POLL_INTERVAL);
  }
}

document.body.classList.toggle("player-only", isPlayerOnly);
followAddress(showView, start);
if (isServed) setTimeout(poll, POLL_INTERVAL);
