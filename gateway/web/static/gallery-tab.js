// The Gallery tab: creates galleries, and enrols, identifies and erases identities.

import { runAction } from "./activity.js";
import { ProblemError, buildGalleryPath, sendRequest } from "./api.js";
import { renderDecisionBanner, showDecision, showEnrolment, showFaceScores, showGroupDecision, showMismatch } from "./decision.js";
import { showDialog, getElement, formatCount, createElement, createBidiText, onSubmit } from "./dom.js";
import { FacePicker } from "./face-picker.js";
import { photoPicker } from "./face-tab.js";
import { getSelectedGallery, listGalleries, setSelectedGallery } from "./galleries.js";
import { fetchGroup } from "./group.js";
import { clearIdentities, listIdentities } from "./identity-list.js";
import { describeProblem } from "./messages.js";
import { isImage, isSinglePhoto, isVideo } from "./photos.js";
import { FilePicker } from "./picker.js";
import { showSignature } from "./signature-view.js";
import { fetchTemplateTopology } from "./template.js";

const SOURCE_LABELS = { image: "photos", video: "videos", scan: "scans", external: "mesh sequences" };
/** How many faces the menu offers for a video or several photos, whose faces the page cannot count. */
const UNCOUNTED_FACES = 5;

const facePicker = new FacePicker(getElement("capture-faces"), selectFace);
const capturePicker = new FilePicker(getElement("capture-picker"), {
  prompt: "Drop or choose a capture",
  hint: "Photos, a group photo, a video, a scan or a mesh sequence",
  getNextHint: () => "Drop or choose another",
  onPick: setCapture,
});

let selectedName = null; // The name of the gallery that is displayed.
let gallery = null; // Its record, once loaded.
let group = null; // The faces in the capture's first photo, once loaded.
let groupRequest = null; // Resolves to `group`.
let decisions = []; // The gallery's decision on each face of `group`.
let offeredPhotos = null; // The Face tab's files when this tab was last opened.
const submissions = new Set(); // The captures that are queued or in flight, each as {path, files, face, done}.

/** Lists the galleries. Photos that are new in the Face tab become the capture. */
export function openGalleryTab() {
  if (photoPicker.files.length && photoPicker.files !== offeredPhotos) setCapture(photoPicker.files);
  offeredPhotos = photoPicker.files;
  runAction("List the galleries", refreshGalleries);
}

async function refreshGalleries(callApi) {
  const galleries = await listGalleries(callApi);
  const findName = (expectedName) => galleries.find(({ name }) => name === expectedName)?.name;
  const name = findName(getSelectedGallery()) ?? findName(selectedName) ?? galleries[0]?.name ?? null;
  if (name !== selectedName) selectGallery(name);
  getElement("gallery").classList.toggle("has-selection", selectedName !== null);
  getElement("gallery-list").replaceChildren(...galleries.map(createGalleryRow));
  await loadGallery(callApi);
}

function createGalleryRow({ name, identities, features }) {
  const button = createElement("button", { className: "list-button", value: name, ariaCurrent: name === selectedName }, createBidiText(name));
  button.append(createElement("small", {}, [features, formatCount(identities, "person", "people")].filter(Boolean).join(" · ")));
  button.onclick = () => {
    selectGallery(name);
    runAction("Open the gallery", loadGallery);
  };
  return createElement("li", {}, button);
}

function selectGallery(name) {
  [selectedName, gallery] = [name, null];
  setSelectedGallery(name);
  for (const button of getElement("gallery-list").querySelectorAll("button")) button.ariaCurrent = button.value === name;
  getElement("calibration").replaceChildren();
  clearIdentities();
  resetDecision();
}

async function loadGallery(callApi) {
  const name = selectedName;
  if (name === null) return;
  const record = await callApi({ path: buildGalleryPath(name) });
  if (name !== selectedName) return;
  gallery = record;
  const { state, detail } = record.calibration;
  const features = record.features === "appearance" ? "appearance, from photos and videos" : `shape, from ${SOURCE_LABELS[record.source] ?? record.source}`;
  const summary = `${formatCount(record.samples, "sample")}, compared by ${features}.`;
  const emptyText = "Nobody yet. The first capture decides which kind this gallery takes.";
  getElement("calibration").textContent = record.samples ? `${summary} ${state === "calibrated" ? "Ready to decide." : detail}` : emptyText;
  await Promise.all([updateSignature(), listIdentities(callApi, name, confirmAndErase)]);
}

async function confirmAndErase(question, path) {
  getElement("confirm-text").replaceChildren(...question, " This cannot be undone.");
  if (!(await showDialog(getElement("confirm")))) return;
  await runAction("Erase", async (callApi) => {
    await callApi({ method: "DELETE", path });
    resetDecision();
    await refreshGalleries(callApi);
  });
}

const updateSignature = () => showSignature(gallery, group, decisions, selectFace);

function resetDecision() {
  renderDecisionBanner("waiting", ["Who is this?"], ["Choose a capture, then enrol it under a name, or identify it."]);
  setDecisions([]);
}

function setDecisions(items) {
  decisions = items;
  facePicker.showNames(decisions);
  updateSignature();
}

function setCapture(files) {
  capturePicker.setFiles(files);
  facePicker.clear();
  group = null;
  resetDecision();
  // A failure is not shown, because the gallery's routes report it too, and need no scope for meshes.
  groupRequest = files.length && files.every(isImage) ? fetchGroup(sendRequest, files[0]).catch(() => null) : null;
  groupRequest?.then((loadedGroup) => {
    if (files !== capturePicker.files) return;
    group = loadedGroup;
    if (group?.faces.length > 1 && files.length === 1) facePicker.showGroup(group, null);
    updateSignature();
  });
}

function selectFace(index) {
  if (!facePicker.faceCount) return;
  facePicker.select(index);
  if (decisions[index]) showFaceScores(decisions[index]);
}

/** Resolves to the multipart field that takes `files`. */
async function selectField(files) {
  if (files.every(isImage)) return "image";
  if (files.every(isVideo)) return "video";
  if (gallery?.samples) return gallery.source === "scan" ? "scan" : "sequence";
  // Fitted meshes share their triangles with each other or with the template. Raw scans do not.
  const signature = await sendRequest({ method: "POST", path: "v1/signatures", query: { selection: 0 }, field: "sequence", files }).catch(() => null);
  return signature && (signature.signatures.length > 1 || signature.topology === (await fetchTemplateTopology())) ? "sequence" : "scan";
}

/**
 * Sends the capture to a route of the selected gallery, after the captures before it. A double click sends it once.
 * `showResponse(response, isCurrent, callApi)` handles the response, and `onMismatch(error)`, if given, an `identity_mismatch`.
 */
function submitCapture(label, route, query, showResponse, onMismatch) {
  runAction(label, async (callApi) => {
    const [name, { files }, path] = [selectedName, capturePicker, buildGalleryPath(selectedName, ...route)];
    if (!files.length) throw new ProblemError("No capture yet", "Drop a file, take a photo with the webcam, or use the sample.");
    const duplicate = [...submissions].find((other) => other.path === path && other.files === files && other.face === query.face);
    if (duplicate) return duplicate.done;
    resetDecision();
    const isCurrent = () => name === selectedName && files === capturePicker.files;
    const sendCapture = async () => callApi({ method: "POST", path, query, field: await selectField(files), files });
    const submission = { path, files, face: query.face, done: Promise.allSettled([...submissions].map(({ done }) => done)).then(sendCapture) };
    submissions.add(submission);
    const [result] = await Promise.allSettled([submission.done, groupRequest]);
    submissions.delete(submission);
    if (result.status === "fulfilled") return showResponse(result.value, isCurrent(), callApi);
    if (result.reason.code === "identity_mismatch" && isCurrent() && onMismatch) return onMismatch(result.reason);
    if (result.reason.code === "multiple_faces" && isCurrent() && !facePicker.faceCount) facePicker.showCount(UNCOUNTED_FACES, null, "Face 0 is the largest.");
    throw result.reason;
  });
}

/** Shows a response of the identify route, with or without `face=all`. */
function showIdentification(response) {
  const items = response.items ?? [response];
  if (items.length > 1) {
    showGroupDecision(group ?? { faces: items }, items, selectFace);
    return setDecisions(items);
  }
  if (!items[0].code) return showDecision(items[0]);
  const { title, message } = describeProblem(items[0]);
  throw new ProblemError(title, message);
}

onSubmit(getElement("new-gallery"), () =>
  runAction("Create the gallery", async (callApi) => {
    const { name } = await callApi({ method: "PUT", path: buildGalleryPath(getElement("new-gallery").gallery.value.trim()) });
    getElement("new-gallery").reset();
    selectGallery(name);
    await refreshGalleries(callApi);
  }),
);

function enrolCapture(name, query) {
  const showResponse = (enrolment, isCurrent, callApi) => {
    // The user may already have typed the next name.
    if (getElement("enrol").person.value.trim() === name) getElement("enrol").reset();
    if (isCurrent) showEnrolment(name, enrolment);
    return refreshGalleries(callApi);
  };
  const offerOverride = (error) => showMismatch(name, error, () => enrolCapture(name, { ...query, check_person: false }));
  submitCapture("Enrol", ["identities", name, "samples"], query, showResponse, offerOverride);
}

onSubmit(getElement("enrol"), () => enrolCapture(getElement("enrol").person.value.trim(), { face: facePicker.selectedIndex }));

addEventListener("face-deleted", () => setCapture([]));

getElement("identify").onclick = () => {
  const face = isSinglePhoto(capturePicker.files) ? "all" : facePicker.selectedIndex;
  submitCapture("Identify", ["identify"], { face }, (response, isCurrent) => isCurrent && showIdentification(response));
};
getElement("erase-gallery").onclick = () =>
  confirmAndErase(["Erase the gallery ", createBidiText(selectedName), " and everyone in it?"], buildGalleryPath(selectedName));
