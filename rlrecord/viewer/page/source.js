// Where answers come from: the server, or a table that a shared page carries. `viewer/routes.py` describes them.

/** @type {{answers: Record<string, any>, start?: string, player_only?: boolean} | null} */
const embedded = JSON.parse(document.getElementById("embedded")?.textContent ?? "null");

/** Whether there is a server, whose data may grow. */
export const isServed = embedded === null;
/** The hash to open if the URL has none. */
export const start = embedded?.start ?? "";
/** Whether to show only an episode's player, as in a notebook. */
export const isPlayerOnly = embedded?.player_only ?? false;
export const hasOverview = isServed || (!isPlayerOnly && Object.hasOwn(embedded.answers, "api/overview"));

export const loadVersion = () => loadJson("api/version");
export const loadFacts = () => loadJson("api/facts");
export const loadOverview = () => loadJson("api/overview");
export const loadEpisode = (key) => loadJson(episodeUrl(key));
export const loadSteps = (key, lane, block) => loadJson(episodeUrl(key, lane, "steps", block));
export const loadInfos = (key, lane, block) => loadJson(episodeUrl(key, lane, "infos", block));
export const loadImage = (key, lane, image, position) => loadPng(episodeUrl(key, lane, "image", image, position));
export const loadRender = (key, index) => loadPng(episodeUrl(key, "render", index));

const episodeUrl = (...parts) => `api/episode/${parts.map(encodeURIComponent).join("/")}`;

async function loadJson(/** @type {string} */ url) {
  return isServed ? (await request(url)).json() : embeddedAnswer(url);
}

/** @returns {Promise<CanvasImageSource>} Decoded already, so that drawing it does not wait. */
async function loadPng(/** @type {string} */ stem) {
  if (isServed) return createImageBitmap(await (await request(`${stem}.png`)).blob());
  const image = new Image();
  image.src = embeddedAnswer(`${stem}.png`);
  await image.decode();
  return image;
}

async function request(/** @type {string} */ url) {
  const response = await fetch(url).catch(() => {
    throw new Error("The server does not answer. Is `rlrecord view` still running?");
  });
  if (response.ok) return response;
  const isOurs = response.headers.get("content-type")?.startsWith("application/json");
  throw new Error(isOurs ? (await response.json()).error : `The server answered with the status ${response.status}.`);
}

function embeddedAnswer(/** @type {string} */ url) {
  if (Object.hasOwn(embedded.answers, url)) return embedded.answers[url];
  throw new Error("This was not included when the page was saved. `rlrecord view` shows the whole dataset.");
}
