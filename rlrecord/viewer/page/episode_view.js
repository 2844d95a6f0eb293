// The view of one episode, or of two side by side: their players, over the controls of the cursor that they share.

import { amend, episodeAddress, link, readChoices } from "./address.js";
import { copyButton } from "./copy.js";
import { Cursor } from "./cursor.js";
import { element, fill, icon, message } from "./dom.js";
import { Episode } from "./episode.js";
import { Player } from "./player.js";
import { hasOverview, isPlayerOnly, loadEpisode } from "./source.js";
import { Timeline } from "./timeline.js";
import { speedFor, transport } from "./transport.js";

export class EpisodeView {
  node = element("div.episode-view", {}, element("p.loading", {}, "Loading…"));
  /** @type {Set<string> | null} The components that have a chart. Null leaves the choice to each player. */
  plotted = null;
  /** Whether a player shows whichever agent acts, while its chosen one does not. */
  followsTurn = true;
  /** @type {Player[]} */
  #players = [];
  /** Aborted when the players are replaced or the view is left. */
  #showing = new AbortController();
  #version = null;

  /** @param {import("./overview.js").Overview} overview Where its links lead back to. */
  constructor(overview) {
    this.overview = overview;
  }

  /** What ends the listeners of the players on screen. */
  get closed() {
    return this.#showing.signal;
  }

  /** The charts of all its players. */
  get tracks() {
    return this.#players.flatMap((player) => [...player.shownTracks.values()]);
  }

  async open(/** @type {URLSearchParams} */ address) {
    const choices = readChoices(address);
    if (address.has("plot")) this.plotted = new Set(address.getAll("plot").filter((name) => name));
    this.followsTurn = address.get("follow") !== "no";
    scrollTo(0, 0);
    let episodes;
    try {
      episodes = await Promise.all(choices.map(async ({ key }) => new Episode(await loadEpisode(key))));
    } catch (error) {
      return fill(this.node, element("div.stage", {}, this.#backLink(), message("error", error.message)));
    }
    // An agent that joins late is shown from then on, or the player would open on another's step.
    const joined = episodes.length === 1 ? episodes[0].lanes[choices[0].lane]?.ticks[0] : 0;
    if (!this.closed.aborted) this.#show(episodes, choices, Number(address.get("step") ?? joined) || 0);
  }

  close() {
    this.#showing.abort();
    this.cursor?.pause();
  }

  /** Shows the steps that a running recording has added, with the cursor as it was. */
  async catchUp(/** @type {string} */ version) {
    const shown = this.#players.map((player) => player.episode);
    if (version === this.#version || !shown.length) return;
    const reload = async (episode) => (episode.mayGrow ? new Episode(await loadEpisode(episode.key)) : episode);
    const episodes = await Promise.all(shown.map(reload));
    this.#version = version;
    if (this.closed.aborted || episodes.every((episode, index) => episode.extent === shown[index].extent)) return;
    const [{ step, speed, playing }, { zoomedSteps }, top] = [this.cursor, this.timeline, scrollY];
    this.close();
    this.#showing = new AbortController();
    await this.#show(episodes, this.#choices(), step, speed, zoomedSteps);
    scrollTo(0, top);
    if (playing && !this.closed.aborted) this.cursor.play();
  }

  /** Has the players show a change of agent or of charts. */
  update() {
    for (const player of this.#players) player.showTracks();
    for (const track of this.tracks) track.chart.redraw(); // A scale may be shared with one that has gone.
    this.cursor.refresh();
  }

  #choices() {
    return this.#players.map((player) => player.choice);
  }

  #show(/** @type {Episode[]} */ episodes, choices, /** @type {number} */ step, speed, zoomedSteps) {
    const first = Math.min(...episodes.map((episode) => episode.first_tick));
    const last = Math.max(...episodes.map((episode) => episode.last_tick));
    this.cursor = new Cursor(first, last, speed ?? speedFor(last - first));
    this.timeline = new Timeline(this.cursor, zoomedSteps);
    this.#players = episodes.map((episode, index) => new Player(this, episode, choices[index].lane));
    for (const player of this.#players) this.#addLinks(player);
    const stage = element("div.stage", {}, ...this.#players.map((player) => player.node));
    stage.classList.toggle("side-by-side", episodes.length > 1);
    fill(this.node, stage, transport(this.timeline, this.closed));
    this.cursor.addEventListener("change", () => this.#noteAddress(), { signal: this.closed });
    return this.cursor.seek(step);
  }

  #noteAddress() {
    const address = episodeAddress(this.#choices());
    address.set("step", this.cursor.step);
    if (!this.followsTurn) address.set("follow", "no");
    if (this.plotted) for (const name of this.plotted.size ? this.plotted : [""]) address.append("plot", name);
    amend(address);
  }

  #backLink() {
    return hasOverview && link("a.button.back", this.overview.address(), icon("previous"), "Episodes");
  }

  #addLinks(/** @type {Player} */ player) {
    if (isPlayerOnly) return;
    const { code } = player.episode;
    const other = this.#players.find((each) => each !== player);
    const compare = () => link("a.button", this.overview.address(player.choice), icon("compare"), "Compare");
    const close = () => link("a.button", episodeAddress([other.choice]), icon("close"), "Close");
    const tools = [code && copyButton("Copy filter", () => code), other ? close() : hasOverview && compare()];
    if (hasOverview && player === this.#players[0]) player.heading.prepend(this.#backLink());
    player.heading.append(element("div.tools", {}, ...tools));
  }
}
