// The Group tool: every face of a photo in one scene, with its name from the chosen gallery.

import { runAction } from "./activity.js";
import { buildGalleryPath, sendRequest } from "./api.js";
import { getElement, saveBlob } from "./dom.js";
import { renderFaceList } from "./face-list.js";
import { getSelectedGallery, listGalleries, setSelectedGallery } from "./galleries.js";
import { createGroupRequest } from "./group.js";
import { SceneLabels } from "./scene-labels.js";

const galleryMenu = getElement("group-gallery");

export class GroupPanel {
  group = null;
  #callbacks = {};
  #decisions = [];
  #isShown = false;
  /** Identifies the latest call of `loadNames`. The results of earlier calls are ignored. */
  #currentLoad = null;

  constructor(viewer) {
    Object.assign(this, { viewer, labels: new SceneLabels(viewer) });
    galleryMenu.onchange = () => {
      setSelectedGallery(galleryMenu.value || null);
      runAction("Name the faces", (callApi) => this.loadNames(callApi));
    };
    getElement("download-group").onclick = () =>
      runAction("Download group.glb", async (callApi) => saveBlob(await callApi(createGroupRequest(this.group.file)), "group.glb"));
  }

  /** Sets a group from group.js, or null. `callbacks` are `onPick(index)` and `onNames(decisions)`. */
  setGroup(group, callbacks = {}) {
    [this.group, this.#callbacks, this.#currentLoad] = [group, callbacks, null];
    getElement("group-tool").hidden = !group;
    if (group) return this.#showNames([]);
    getElement("group-faces").replaceChildren();
    this.labels.clear();
  }

  /** Lists the galleries, and identifies every face in the chosen one. */
  async loadNames(callApi) {
    const [load, files] = [(this.#currentLoad = {}), [this.group.file]];
    const allGalleries = await listGalleries(sendRequest).catch((error) => {
      if (error.code !== "forbidden") throw error;
      return []; // The key may have only the faces scope.
    });
    if (load !== this.#currentLoad) return;
    const names = allGalleries.filter(({ identities, source, features }) => identities && (source === "image" || features === "appearance")).map(({ name }) => name);
    galleryMenu.replaceChildren(new Option("No gallery", ""), ...names.map((name) => new Option(name, name, false, name === getSelectedGallery())));
    getElement("no-group-gallery").hidden = names.length > 0;
    this.#showNames([]);
    if (!galleryMenu.value) return;
    const { items } = await callApi({ method: "POST", path: buildGalleryPath(galleryMenu.value, "identify"), query: { face: "all" }, field: "image", files });
    if (load === this.#currentLoad) this.#showNames(items);
  }

  async load() {
    const { group } = this;
    return () => {
      if (group !== this.group) return;
      this.#isShown = true;
      this.viewer.update({ mesh: group.scene });
      this.labels.show(group.faces, this.#decisions, this.#callbacks.onPick);
    };
  }

  clear() {
    this.#isShown = false;
    this.labels.clear();
  }

  #showNames(decisions) {
    const { onPick, onNames } = this.#callbacks;
    this.#decisions = decisions;
    renderFaceList(getElement("group-faces"), this.group, decisions, onPick);
    if (this.#isShown) this.labels.show(this.group.faces, decisions, onPick);
    onNames(decisions);
  }
}
