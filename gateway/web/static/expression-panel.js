// The Animate tool: drives the mesh's blendshapes from sliders, from a video's animation, or from the webcam.

import { runAction, showError } from "./activity.js";
import { createElement, getElement } from "./dom.js";
import { readGlb } from "./formats.js";
import { trackWebcam } from "./live.js";
import { applyPose, createHeadRotation, sampleAnimation } from "./rig.js";
import { FRONTAL_VIEW } from "./viewer.js";

// Each key is the start of the names of the blendshapes that it sets.
const PRESETS = {
  Neutral: {},
  Smile: { mouthSmile: 0.8, cheekSquint: 0.4, mouthUpperUp: 0.3 },
  Wink: { eyeBlinkLeft: 1, cheekSquintLeft: 0.5, mouthSmileLeft: 0.5 },
  Surprise: { jawOpen: 0.4, eyeWide: 0.8, browInnerUp: 0.9, browOuterUp: 0.8 },
};
const splitWords = (name) => name.split(/(?=[A-Z])/).map((word) => word.toLowerCase());

export class ExpressionPanel {
  #mesh = null;
  #sliders = [];
  #fetchSequence = null;
  /** Aborts the playback or the live tracking that is running. */
  #playback = null;

  /** `onMove` is called when the surface moves, which invalidates the points that were marked on it. */
  constructor(viewer, onMove) {
    Object.assign(this, { viewer, onMove });
    getElement("expression-photo").onclick = () => this.#showWeights(this.#mesh.weights);
    for (const [label, preset] of Object.entries(PRESETS)) {
      const getWeight = (name) => Object.entries(preset).find(([prefix]) => name.startsWith(prefix))?.[1] ?? 0;
      getElement("expression-presets").append(createElement("button", { onclick: () => this.#showWeights(this.#mesh.targetNames.map(getWeight)) }, label));
    }
    getElement("blendshapes").oninput = () => this.#showWeights(this.#sliders.map(({ valueAsNumber }) => valueAsNumber));
    getElement("live").onclick = () => this.#togglePlayback("live", (signal) => this.#trackWebcam(signal).catch(showError));
    getElement("play").onclick = () => this.#togglePlayback("play", (signal) => this.#playSequence(signal));
    // The camera must not stay on behind another tab or tool.
    addEventListener("hashchange", () => this.stop());
    getElement("tool").addEventListener("change", () => this.stop());
  }

  async load(callApi, face, region) {
    const mesh = await face.fetchMesh(callApi, { region, blendshapes: await face.getBlendshapesOption() });
    const query = { format: "glb", region, face: face.query.face, ipd_mm: face.query.ipd_mm };
    const fetchSequence = (callApi) => callApi({ method: "POST", path: "v1/sequences", query, ...face.upload, saveAs: "sequence.glb" }).then(readGlb);
    return () => {
      [this.#mesh, this.#fetchSequence] = [mesh, fetchSequence];
      getElement("expression").hidden = !mesh.targetNames.length;
      getElement("play").hidden = face.upload.field !== "video";
      this.#renderSliders(mesh.targetNames);
      this.#showPhotoExpression();
    };
  }

  clear() {
    this.stop();
    [this.#mesh, this.#fetchSequence] = [null, null];
    getElement("expression").hidden = true;
  }

  stop() {
    this.#playback?.abort();
  }

  /** Creates a slider for each name, in a fieldset for each first word: "eyeBlinkLeft" becomes "blink left" under "eye". */
  #renderSliders(names) {
    const fieldsets = {};
    this.#sliders = names.map((name) => {
      const [part, ...words] = splitWords(name);
      const slider = createElement("input", { name, type: "range", min: 0, max: 1, step: 0.01, ariaLabel: [part, ...words].join(" ") });
      fieldsets[part] ??= createElement("fieldset", {}, createElement("legend", {}, part));
      fieldsets[part].append(createElement("label", { title: name }, createElement("span", {}, words.join(" ")), slider));
      return slider;
    });
    getElement("blendshapes").replaceChildren(...Object.values(fieldsets));
  }

  #showPhotoExpression() {
    this.#showPose(this.#mesh, { weights: this.#mesh.weights });
  }

  #showWeights(weights) {
    this.stop();
    this.#showPose(this.#mesh, { weights });
    this.onMove();
  }

  #showPose(mesh, pose) {
    applyPose(mesh, pose);
    this.#sliders.forEach((slider, index) => (slider.value = pose.weights[index]));
    this.viewer.update({ mesh });
  }

  /** Runs `play(signal)` while the button `buttonId` is pressed. */
  async #togglePlayback(buttonId, play) {
    const button = getElement(buttonId);
    const wasPressed = button.ariaPressed === "true";
    this.stop();
    if (wasPressed) return;
    const playback = (this.#playback = new AbortController());
    playback.signal.onabort = () => {
      button.ariaPressed = false;
      getElement("live-preview").hidden = true;
      this.#showPhotoExpression();
    };
    button.ariaPressed = true;
    this.onMove();
    this.viewer.orbit.setView(FRONTAL_VIEW);
    await play(playback.signal);
    playback.abort();
  }

  #trackWebcam(signal) {
    const preview = getElement("live-preview");
    preview.hidden = false;
    return trackWebcam(preview.querySelector("video"), signal, ({ found, blendshapes, pose, error }) => {
      preview.querySelector("figcaption").textContent = found ? "" : (error?.detail ?? "No face in view");
      if (found) this.#showPose(this.#mesh, { weights: this.#mesh.targetNames.map((name) => blendshapes[name]), rotations: createHeadRotation(pose) });
    });
  }

  async #playSequence(signal) {
    let sequence;
    await runAction("Track the video", async (callApi) => (sequence = await this.#fetchSequence(callApi)));
    for (const startMs = performance.now(); sequence && !signal.aborted; await new Promise(requestAnimationFrame)) {
      this.#showPose(sequence, sampleAnimation(sequence.animation, (performance.now() - startMs) / 1000));
    }
  }
}
