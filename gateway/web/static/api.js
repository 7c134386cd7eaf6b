// Sends requests to the public API, and formats the equivalent curl commands.
//
// A request is {method, path, query, field, files, body, saveAs}. `files` are sent in the multipart field `field`.

import { describeProblem } from "./messages.js";

/** An error to show to the user. `code` and `apiDetail` are the API's, or "" if the page itself raised the error. */
export class ProblemError extends Error {
  constructor(title, message, code = "", apiDetail = "") {
    super(message);
    Object.assign(this, { title, code, apiDetail });
  }
}

let apiKey = "";

export const createConnectionError = () =>
  new ProblemError("No response", "The server cannot be reached. Check that `rilievo serve` is running, then try again.");

export function setApiKey(value) {
  apiKey = value;
}

/**
 * Identifies the owner of the current key's fits. The root key and all session keys share one owner.
 * Any other key is 256 random bits, which its 32-bit checksum does not reveal.
 */
export function getKeyOwner() {
  if (!apiKey.startsWith("rlv_")) return "root";
  return String([...apiKey].reduce((checksum, character) => (31 * checksum + character.charCodeAt(0)) >>> 0, 0));
}

/** Validates and percent-encodes a name. "." and ".." are rejected: a browser would resolve them to another route. */
function encodePathSegment(name) {
  if (name === "." || name === ".." || !/^[^/\\\p{Cc}\p{Cs}]{1,200}$/u.test(name.normalize())) {
    throw new ProblemError("Invalid name", "A name must have 1 to 200 characters and no slash, and must not be “.” or “..”.");
  }
  return encodeURIComponent(name);
}

export const buildGalleryPath = (...names) => ["v1/galleries", ...names.map(encodePathSegment)].join("/");

function buildUrl({ path, query = {} }) {
  const url = new URL(path, document.baseURI);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => (value ?? "") !== ""));
  return url.href;
}

const quoteShellWord = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
// curl treats commas and semicolons in a file name as separators, unless the name is in double quotes.
const quoteFormFileName = (name) => (/^\w[\w.-]*$/.test(name) ? name : `"./${name.replace(/["\\]/g, "\\$&")}"`);

/** Opens a WebSocket to `path`. A browser cannot set its headers, so the API key is the first message. */
export function openWebSocket(path) {
  const socket = new WebSocket(buildUrl({ path }).replace(/^http/, "ws"));
  socket.addEventListener("open", () => socket.send(JSON.stringify({ key: apiKey })));
  return socket;
}

/** Returns the shell command for `request`. The command reads the API key from `$KEY`. */
export function formatCurlCommand(request) {
  const { method = "GET", field, files = [], saveAs } = request;
  const words = [
    ...(method === (files.length ? "POST" : "GET") ? [] : ["-X", method]),
    ...files.flatMap((file) => ["-F", `${field}=@${quoteFormFileName(file.name)}`]),
    buildUrl(request),
    ...(saveAs ? ["-o", saveAs] : []),
  ];
  return `curl -H "Authorization: Bearer $KEY" ${words.map(quoteShellWord).join(" ")}`;
}

/**
 * Resolves to the response's JSON, or to a Blob if `request.saveAs` is set. Rejects with a ProblemError.
 * `onUpload` receives the uploaded fraction (0 to 1), which XMLHttpRequest reports and fetch does not.
 */
export function sendRequest(request, onUpload = () => {}) {
  const { method = "GET", field, files = [], saveAs } = request;
  const form = new FormData();
  for (const file of files) form.append(field, file);
  return new Promise((resolve, reject) => {
    const xhr = new XMLHttpRequest();
    xhr.open(method, buildUrl(request));
    xhr.responseType = "blob";
    // A header is bytes, and the server compares the key's UTF-8.
    if (apiKey) xhr.setRequestHeader("Authorization", `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey))}`);
    xhr.upload.onprogress = (event) => onUpload(event.loaded / event.total);
    xhr.onerror = () => reject(createConnectionError());
    xhr.onload = () => resolve(parseResponse(xhr, saveAs));
    xhr.send(files.length ? form : request.body);
  });
}

async function parseResponse({ status, response }, asBlob) {
  if (status === 204) return null;
  if (status < 300 && asBlob) return response;
  const body = await new Response(response).json().catch(() => null);
  if (status < 300 && body) return body;
  if (body?.detail) {
    const { title, message } = describeProblem(body);
    throw new ProblemError(title, message, body.code, body.detail);
  }
  if (status === 413) throw new ProblemError("Upload too large", "A proxy in front of the server rejected the upload with HTTP 413.");
  throw new ProblemError("Unexpected response", `A proxy in front of the server returned HTTP ${status}. Try again shortly.`);
}
