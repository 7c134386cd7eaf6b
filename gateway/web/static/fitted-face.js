// One fit of the Face tab, and the files that the server renders from it.

import { createFit } from "./cached-fits.js";
import { readGlb } from "./formats.js";
import { isVideo } from "./photos.js";

export class FittedFace {
  /** Set once the face is replaced or deleted. Responses for a stale face are ignored. */
  isStale = false;
  /** A promise of the face record, set by `fit`. */
  record = null;
  #meshes = new Map();

  /** `query` has the options of the fit. */
  constructor(files, query) {
    this.upload = { field: files.some(isVideo) ? "video" : "image", files };
    this.query = query;
  }

  fit(callApi) {
    return (this.record = createFit(callApi, this.upload, this.query));
  }

  /** Resolves to a Blob if `saveAs` is set, or else to JSON. If the server's cache entry has expired, the face is fitted again. */
  fetchFile(callApi, route, query, saveAs) {
    const sendRequest = async () => callApi({ path: `v1/faces/${(await this.record).id}/${route}`, query, saveAs });
    return sendRequest().catch((error) => {
      // A stale face may have been deleted on purpose.
      if (error.code !== "not_found" || this.isStale) throw error;
      this.fit(callApi);
      return sendRequest();
    });
  }

  /** Resolves to the parsed GLB with the options in `query`. Each is fetched once. */
  fetchMesh(callApi, query) {
    const key = JSON.stringify(query);
    if (!this.#meshes.has(key)) {
      this.#meshes.set(key, this.fetchFile(callApi, "mesh", query, `${query.region}.glb`).then(readGlb));
      this.#meshes.get(key).catch(() => this.#meshes.delete(key));
    }
    return this.#meshes.get(key);
  }

  /** Resolves to the mesh option `blendshapes`: true, or null if the face pack has none. */
  async getBlendshapesOption() {
    return (await this.record).views[0].blendshapes ? true : null;
  }
}
