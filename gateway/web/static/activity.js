// The progress bar, the error banner and the request log with its curl commands.

import { formatCurlCommand, ProblemError, sendRequest } from "./api.js";
import { getElement, createElement, saveBlob } from "./dom.js";

const MAX_LOG_ENTRIES = 50;
const unsavedFiles = new WeakSet();
let runningCount = 0;

/** Records that `file` is not on the user's disk, so that a curl command that names it offers to save it. Returns `file`. */
export function markUnsaved(file) {
  unsavedFiles.add(file);
  return file;
}

/** Shows `error` in the banner. Text between backticks in its message is rendered as code. */
export function showError(error) {
  if (!(error instanceof ProblemError)) console.error(error);
  getElement("error").hidden = false;
  const title = createElement("strong", {}, error.title ?? "Unexpected error");
  const parts = error.message.split("`").map((text, index) => (index % 2 ? createElement("code", {}, text) : text));
  getElement("error-text").replaceChildren(title, ...parts);
}

export function hideError() {
  getElement("error").hidden = true;
}

/**
 * Runs one user action with the progress bar visible, and shows its error if it fails.
 * `action` receives a function that sends and logs a request. The footer shows the first request's curl command.
 */
export async function runAction(label, action) {
  let requestCount = 0;
  const callApi = (request) => sendAndLogRequest(label, request, ++requestCount === 1);
  hideError();
  getElement("status").textContent = `${label}…`;
  updateRunningCount(+1);
  try {
    await action(callApi);
    getElement("status").textContent = label;
  } catch (error) {
    getElement("status").textContent = `${label}: failed`;
    if (error.code === "unauthorized") dispatchEvent(new Event("signed-out"));
    showError(error);
  } finally {
    updateRunningCount(-1);
  }
}

function updateRunningCount(delta) {
  runningCount += delta;
  getElement("progress").hidden = !runningCount;
  getElement("progress").removeAttribute("value");
  document.querySelector("main").ariaBusy = runningCount > 0;
}

async function sendAndLogRequest(label, request, isFirstRequest) {
  const command = formatCurlCommand(request);
  const caption = createElement("small", {}, label);
  const copyButton = createElement("button", { onclick: () => copyText(code, copyButton) }, "Copy");
  const code = createElement("code", {}, command);
  getElement("request-log").prepend(createElement("li", {}, caption, code, createElement("span", {}, ...createSaveButtons(request), copyButton)));
  getElement("request-log").children[MAX_LOG_ENTRIES]?.remove();
  if (isFirstRequest) {
    getElement("last-curl").textContent = command;
    getElement("copy-last").hidden = false;
    getElement("save-last").replaceChildren(...createSaveButtons(request));
  }
  const startMs = performance.now();
  try {
    const response = await sendRequest(request, showUploadProgress);
    caption.append(` · ${Math.round(performance.now() - startMs)} ms`);
    return response;
  } catch (error) {
    caption.append(` · ${error.apiDetail || error.title}`);
    throw error;
  }
}

function createSaveButtons({ files = [] }) {
  const unsaved = files.filter((file) => unsavedFiles.has(file));
  const title = `The command needs ${unsaved.map(({ name }) => name).join(", ")} in its directory`;
  const onclick = () => unsaved.forEach((file) => saveBlob(file, file.name));
  return unsaved.length ? [createElement("button", { title, onclick }, `Save ${unsaved.length > 1 ? "the files" : unsaved[0].name}`)] : [];
}

function showUploadProgress(fraction) {
  if (fraction < 1) getElement("progress").value = fraction;
  else getElement("progress").removeAttribute("value");
}

async function copyText(code, button) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  } catch {
    getSelection().selectAllChildren(code); // The Clipboard API requires HTTPS or localhost.
  }
}

getElement("copy-last").onclick = () => copyText(getElement("last-curl"), getElement("copy-last"));
getElement("error-close").onclick = hideError;
addEventListener("keydown", (event) => event.key === "Escape" && hideError());
