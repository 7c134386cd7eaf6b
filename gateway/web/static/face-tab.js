// The Face tab: chooses the photos, fits them, and passes the fit to the views.

import { runAction, showError } from "./activity.js";
import { getKeyOwner, ProblemError } from "./api.js";
import { deleteFits, hasCachedFits } from "./cached-fits.js";
import { clearDepth, showDepth } from "./depth-map.js";
import { getElement, getCheckedValue, onSubmit } from "./dom.js";
import { createDownloadButtons } from "./downloads.js";
import { FacePicker } from "./face-picker.js";
import { getTool, groupPanel, loadView, selectTool } from "./face-view.js";
import { showFitSummary, showWarnings } from "./fit-summary.js";
import { FittedFace } from "./fitted-face.js";
import { readGlb, readNpy } from "./formats.js";
import { fetchGroup } from "./group.js";
import { clearMethods, compareMethods } from "./methods.js";
import { showOverlay } from "./overlay.js";
import { isSinglePhoto, isVideo, loadBitmap } from "./photos.js";
import { FilePicker } from "./picker.js";

const form = getElement("fit-options");
const facePicker = new FacePicker(getElement("face-picker"), selectFace);
export const photoPicker = new FilePicker(getElement("photo-picker"), {
  prompt: "Drop or choose a photo",
  hint: "One person, a group, or a selfie video",
  getNextHint: () => (basePhotos.length ? "Add more of this person" : "Drop or choose another"),
  accept: "image/*,video/*,.heic,.heif,.hif,.mpo,.pgm,.ppm,.pnm,.mkv,.mts,.m2ts",
  onPick: addFiles,
  onRemove: (files) => (files.length ? selectFiles(files) : startOver()),
});

/** The FittedFace that is displayed or being fitted. */
let currentFace = null;
/** The photos to which the next ones are added. It omits the sample, a video, a group photo and photos that failed. */
let basePhotos = [];
let hasPhoto = false;
const deletionChannel = new BroadcastChannel(`rilievo-forget:${location.pathname}`);

export function openFaceTab() {
  updateDeleteButton();
  if (groupPanel.group) runAction("Name the faces", (callApi) => groupPanel.loadNames(callApi));
  else if (!currentFace) loadView(null, null);
}

function addFiles(files, isSample) {
  const canCombine = !isSample && !files.some(isVideo);
  const isRepeated = (photo) => files.some((file) => ["name", "size", "lastModified"].every((key) => file[key] === photo[key]));
  const earlierPhotos = canCombine ? basePhotos.filter((photo) => !isRepeated(photo)) : [];
  // A pupil distance that was entered before any photo is for this person.
  if (hasPhoto && !earlierPhotos.length) form.ipd_mm.value = "";
  basePhotos = canCombine ? [...earlierPhotos, ...files] : [];
  selectFiles([...earlierPhotos, ...files], files);
}

function selectFiles(files, addedFiles = []) {
  hasPhoto = true;
  basePhotos = basePhotos.filter((photo) => files.includes(photo));
  setFiles(files);
  createFace(addedFiles);
}

function setFiles(files) {
  getElement("photo-notice").textContent = "";
  photoPicker.setFiles(files);
  facePicker.clear();
  groupPanel.setGroup(null);
  if (getTool() === "group") selectTool("fit");
}

function setBasePhotos(photos) {
  basePhotos = photos;
  photoPicker.renderDropZone();
}

function startOver() {
  [hasPhoto, basePhotos, form.ipd_mm.value] = [false, [], ""];
  setFiles([]);
  clearResult();
}

/** Opens another face of the same photos. */
function selectFace(index) {
  if (index !== (currentFace?.query.face ?? 0)) form.ipd_mm.value = "";
  facePicker.select(index);
  if (getTool() === "group") selectTool("fit");
  createFace();
}

function setCurrentFace(face) {
  if (currentFace) currentFace.isStale = true;
  currentFace = face;
  clearMethods();
}

/** Fits the selected files. The result's buttons stay enabled meanwhile, and act on the new face. */
function createFace(addedFiles = []) {
  updateDeleteButton();
  if (!hasPhoto || !form.checkValidity()) return;
  const { files } = photoPicker;
  const face = new FittedFace(files, { ...Object.fromEntries(new FormData(form)), face: facePicker.selectedIndex || null });
  setCurrentFace(face);
  getElement("face").classList.add("fitting");
  runAction("Fit the face", async (callApi) => {
    let faceCount = 0;
    try {
      faceCount = (await face.fit(callApi)).faces_found;
      if (face.isStale) return;
      const isNewGroup = faceCount > 1 && !facePicker.faceCount;
      await Promise.all([showFace(callApi, face), isNewGroup && loadGroup(callApi, files, faceCount)]);
      if (!isNewGroup && !face.isStale) getElement("mesh-view").scrollIntoView({ block: "nearest" });
    } catch (error) {
      if (face.isStale) return;
      if (error.code === "identity_mismatch" && addedFiles.length && addedFiles.length < files.length) return replacePerson(addedFiles);
      setBasePhotos(basePhotos.filter((photo) => !addedFiles.includes(photo)));
      clearResult(); // The previous face must not be mistaken for this photo's result.
      // The other faces of a group may be usable although the largest is not.
      if (error.code === "bad_fit" && isSinglePhoto(files) && !facePicker.faceCount) await loadGroup(callApi, files, faceCount);
      throw error;
    }
  });
}

function replacePerson(files) {
  basePhotos = [];
  addFiles(files, false);
  getElement("photo-notice").textContent = "This is someone else, so the earlier photos were removed.";
}

async function showFace(callApi, face) {
  const { field, files } = face.upload;
  const requests = [face.fetchMesh(callApi, { region: "face" }), loadBitmap(files[0]), loadDepth(callApi, face), loadView(callApi, face)];
  const [record, mesh, image] = await Promise.all([face.record, ...requests]);
  if (face.isStale) return;
  setFitted(true);
  getElement("overlay").hidden = field === "video";
  showOverlay(image, record.views[0], mesh);
  showFitSummary(record, mesh);
  showWarnings(record, isSinglePhoto(files) ? "multiple_faces" : null); // The face picker shows a photo's other faces.
}

/** Offers the `faceCount` faces by number at once. For a single photo, it then adds their boxes and the group's scene. */
async function loadGroup(callApi, files, faceCount) {
  setBasePhotos([]);
  facePicker.showCount(faceCount, 0);
  const group = isSinglePhoto(files) && (await fetchGroup(callApi, files[0]).catch(showError));
  if (files !== photoPicker.files || !group || group.faces.length < 2) return;
  const isFaceChosen = Boolean(facePicker.selectedIndex);
  facePicker.showGroup(group, facePicker.selectedIndex ?? 0);
  groupPanel.setGroup(group, { onPick: selectFace, onNames: (decisions) => facePicker.showNames(decisions) });
  if (getTool() === "fit" && !isFaceChosen) {
    selectTool("group");
    await loadView(callApi, currentFace);
  }
  if (group === groupPanel.group) await groupPanel.loadNames(callApi).catch(showError); // The fit stays valid if this fails.
}

async function loadDepth(callApi, face) {
  const view = getCheckedValue(getElement("depth-frame"));
  const map = await readNpy(await face.fetchFile(callApi, "depth", { format: "npy", view, size: 640 }, "depth.npy"));
  if (!face.isStale && view === getCheckedValue(getElement("depth-frame"))) showDepth(map, view === "frontal");
}

function setFitted(isFitted) {
  getElement("face").classList.toggle("fitted", isFitted);
  getElement("face").classList.remove("fitting");
  getElement("result").hidden = !isFitted;
}

function clearResult() {
  setCurrentFace(null);
  setFitted(false);
  getElement("warnings").replaceChildren();
  showOverlay(null, null, null);
  clearDepth();
  loadView(null, null);
  updateDeleteButton();
}

function updateDeleteButton() {
  getElement("delete-fits").hidden = !hasPhoto && !hasCachedFits();
  getElement("cached-fits-notice").hidden = hasPhoto || !hasCachedFits();
}

function deleteFace() {
  startOver();
  dispatchEvent(new Event("face-deleted"));
  return runAction("Forget the face", (callApi) => deleteFits(callApi).finally(updateDeleteButton));
}

deletionChannel.onmessage = ({ data: owner }) => owner === getKeyOwner() && !getElement("tabs").hidden && deleteFace();
addEventListener("storage", updateDeleteButton);
getElement("delete-fits").onclick = () => {
  deletionChannel.postMessage(getKeyOwner());
  deleteFace();
  photoPicker.dropZone.focus();
};

createDownloadButtons(() => currentFace);
getElement("compare").onclick = () =>
  runAction("Compare the methods", (callApi) => {
    const { upload, query } = currentFace;
    // Unlike `/v1/faces`, this route caches nothing.
    const request = { method: "POST", path: "v1/mesh", ...upload };
    const fetchGlb = (method) => callApi({ ...request, query: { ...query, method, texture: false }, saveAs: `${method}.glb` });
    return compareMethods((method) => fetchGlb(method).then(readGlb));
  });

for (const control of form.elements) control.onchange = () => createFace();
form.ipd_mm.onblur = () => form.checkValidity(); // Non-numeric text fires no "change" event.
form.ipd_mm.oninvalid = (event) => {
  event.preventDefault();
  clearResult();
  const { min, max } = event.target;
  showError(new ProblemError("Invalid pupil distance", `Enter a number from ${min} to ${max} mm, or leave it empty.`));
};
onSubmit(form, () => {}); // Enter also fires "change", which starts the fit.
getElement("depth-frame").onchange = () => {
  clearDepth(); // If the request fails, the previous map must not remain under the new label.
  if (currentFace) runAction("Draw the depth", (callApi) => loadDepth(callApi, currentFace));
};
