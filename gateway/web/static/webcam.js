// Webcam access: opening the camera, encoding its frames, and recording a selfie video.

import { ProblemError } from "./api.js";
import { createElement, getElement, showDialog } from "./dom.js";

const ERROR_MESSAGES = {
  NotAllowedError: "Camera permission was denied. Allow the camera for this page, or choose a file.",
  NotFoundError: "This device has no camera. Choose a file.",
};
const HEAD_TURN_PROMPTS = [["Look at the camera", 1000], ["← Turn slowly to your left", 2000], ["Now slowly to your right →", 3000]];
const VIDEO_BITS_PER_SECOND = 8_000_000;
let isCameraOpen = false;

/**
 * Plays the webcam in the element `video` while `useCamera()` runs, and resolves to its result.
 * A call while the camera is starting or open, as from a double click, resolves to undefined.
 */
export async function withCamera(video, idealWidth, useCamera) {
  if (isCameraOpen) return;
  if (!navigator.mediaDevices) throw new ProblemError("No webcam", "Browsers allow camera access only over HTTPS, or on localhost.");
  isCameraOpen = true;
  try {
    video.srcObject = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "user", width: { ideal: idealWidth } } }).catch((error) => {
      throw new ProblemError("No webcam", ERROR_MESSAGES[error.name] ?? "The camera did not start. Another program may be using it.");
    });
    await video.play();
    return await useCamera();
  } finally {
    for (const track of video.srcObject?.getTracks() ?? []) track.stop();
    [video.srcObject, isCameraOpen] = [null, false];
  }
}

/** Resolves to the current frame as a JPEG Blob. Only the preview is mirrored: a mirrored photo has another shape. */
export function encodeFrame(video, quality) {
  const frame = createElement("canvas", { width: video.videoWidth, height: video.videoHeight });
  frame.getContext("2d").drawImage(video, 0, 0);
  return new Promise((resolve) => frame.toBlob(resolve, "image/jpeg", quality));
}

/** Shows the camera dialog, and resolves to the Blob of a photo or of a selfie video, or to undefined if the user cancels. */
export function captureFromWebcam() {
  const dialog = getElement("camera");
  const video = dialog.querySelector("video");
  return withCamera(video, 1920, async () => {
    let recording;
    getElement("record-video").onclick = () => (recording = recordHeadTurn(dialog, video.srcObject));
    const action = await showDialog(dialog);
    const videoBlob = await recording;
    return action === "photo" ? encodeFrame(video, 0.95) : action === "video" ? videoBlob : undefined;
  });
}

/** Records `stream` while the dialog shows each of HEAD_TURN_PROMPTS, and then closes the dialog. Resolves to the Blob. */
async function recordHeadTurn(dialog, stream) {
  const recorder = new MediaRecorder(stream, { videoBitsPerSecond: VIDEO_BITS_PER_SECOND });
  const recording = new Promise((resolve) => (recorder.ondataavailable = ({ data }) => resolve(data)));
  const closed = new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  recorder.start();
  dialog.querySelector("[value='']").focus();
  dialog.classList.add("recording");
  for (const [text, durationMs] of HEAD_TURN_PROMPTS) {
    getElement("camera-prompt").textContent = text;
    await Promise.race([closed, new Promise((resolve) => setTimeout(resolve, durationMs))]);
  }
  recorder.stop();
  dialog.classList.remove("recording");
  getElement("camera-prompt").textContent = "";
  dialog.close("video"); // No effect if the user has cancelled.
  return recording;
}
