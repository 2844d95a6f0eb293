// Hands code to the reader.

import { element, fill, icon, iconButton } from "./dom.js";

/**
 * A button that copies code, and shows what it copied.
 * @param {string} label
 * @param {() => string} makeCode
 * @returns {HTMLElement}
 */
export function copyButton(label, makeCode) {
  return element("button.copy", { onclick: () => showAndCopy(makeCode()) }, icon("copy"), label);
}

async function showAndCopy(/** @type {string} */ text) {
  const status = element("h3", { role: "status" });
  const code = element("pre", {}, text);
  const header = element("header", {}, status, iconButton("close", "Close", () => dialog.close()));
  const onclick = (/** @type {Event} */ event) => event.target === dialog && dialog.close();
  const attributes = { "aria-label": "Python code", onclick, onclose: () => dialog.remove() };
  const dialog = element("dialog.code", attributes, element("div.card", {}, header, code));
  document.body.append(dialog);
  dialog.showModal();
  try {
    await navigator.clipboard.writeText(code.textContent);
    fill(status, "Copied to the clipboard");
  } catch {
    // Browsers keep the clipboard from a frame, and from a page that came from another machine without TLS.
    getSelection().selectAllChildren(code);
    fill(status, "Press Ctrl+C or ⌘C to copy");
  }
}
