// File input by drag and drop, paste, the file dialog, the webcam or the sample photo.

import { hideError, markUnsaved, showError } from "./activity.js";
import { createConnectionError } from "./api.js";
import { formatCount, createElement, createScaledCanvas } from "./dom.js";
import { loadBitmap } from "./photos.js";
import { captureFromWebcam } from "./webcam.js";

const THUMBNAIL_PX = 160;
const MAX_THUMBNAILS = 16;
let webcamFileCount = 0;

export class FilePicker {
  files = [];
  #fileList = createElement("ul", { className: "thumbnails" });

  /**
   * `prompt` and `hint` are shown while no file is selected, and `getNextHint()` afterwards. `onPick(files, isSample)`
   * receives the files that the user chose, and `onRemove(files)` those that remain after a removal. Both must call `setFiles`.
   */
  constructor(root, { prompt, hint, getNextHint, accept = "", onPick, onRemove = onPick }) {
    Object.assign(this, { prompt, hint, getNextHint, onPick, onRemove });
    const input = createElement("input", { type: "file", multiple: true, accept, hidden: true });
    input.onchange = () => {
      this.#acceptFiles([...input.files]);
      input.value = ""; // Otherwise selecting the same file again fires no "change" event.
    };
    const createButton = (text, getFiles) => {
      const acceptFiles = (files) => this.#acceptFiles(files.map(markUnsaved), getFiles === fetchSample);
      return createElement("button", { onclick: () => getFiles().then(acceptFiles, showError) }, text);
    };
    this.dropZone = createElement("button", { className: "drop-zone", onclick: () => input.click() });
    root.className = "picker";
    root.append(this.#fileList, this.dropZone, createButton("Webcam", createWebcamFile), createButton("Sample", fetchSample), input);
    this.setFiles([]);

    // The whole window accepts drops: a drop outside the drop zone would otherwise navigate to the file.
    for (const type of ["dragover", "dragleave", "drop", "paste"]) {
      addEventListener(type, (event) => {
        const transfer = event.dataTransfer ?? event.clipboardData;
        if (!transfer?.types.includes("Files")) return;
        event.preventDefault();
        root.classList.toggle("dragging", type === "dragover");
        if (root.offsetParent) this.#acceptFiles([...transfer.files].map((file) => (type === "paste" ? markUnsaved(file) : file)));
      });
    }
  }

  /** Replaces the selection and its thumbnails. */
  setFiles(files) {
    this.files = files;
    this.renderDropZone();
    this.#fileList.replaceChildren(...(files.length > MAX_THUMBNAILS ? [] : files.map((file) => this.#createThumbnail(file))));
  }

  renderDropZone() {
    const [first, ...rest] = this.files;
    const title = first ? first.name + (rest.length ? ` and ${formatCount(rest.length, "more", "more")}` : "") : this.prompt;
    this.dropZone.replaceChildren(createElement("span", {}, title, createElement("small", {}, first ? this.getNextHint() : this.hint)));
  }

  #createThumbnail(file) {
    const onclick = () => {
      hideError();
      this.onRemove(this.files.filter((other) => other !== file));
      this.dropZone.focus();
    };
    const button = createElement("button", { ariaLabel: `Remove ${file.name}`, title: `Remove ${file.name}`, onclick });
    loadBitmap(file).then((image) => button.append(image ? createScaledCanvas(image, THUMBNAIL_PX) : file.name.split(".").at(-1).slice(0, 4)));
    return createElement("li", {}, button);
  }

  #acceptFiles(files, isSample = false) {
    if (!files.length) return;
    hideError();
    this.onPick(files, isSample);
  }
}

async function fetchSample() {
  const response = await fetch("page/sample.jpg").catch(() => null);
  if (!response?.ok) throw createConnectionError();
  return [new File([await response.blob()], "sample.jpg", { type: "image/jpeg" })];
}

async function createWebcamFile() {
  const blob = await captureFromWebcam();
  const suffix = blob?.type.match(/mp4|webm/)?.[0] ?? "jpg";
  return blob ? [new File([blob], `webcam-${++webcamFileCount}.${suffix}`, { type: blob.type })] : [];
}
