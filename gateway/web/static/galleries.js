// The list of galleries, and the one that this browser tab has chosen. Both the Face and the Gallery tab use them.

const SELECTION_ENTRY = `rilievo-gallery:${location.pathname}`;

export const getSelectedGallery = () => sessionStorage.getItem(SELECTION_ENTRY);

/** Stores the chosen gallery's name, so that it survives a reload. null removes it. */
export function setSelectedGallery(name) {
  if (name === null) sessionStorage.removeItem(SELECTION_ENTRY);
  else sessionStorage.setItem(SELECTION_ENTRY, name);
}

/** Resolves to the summaries of all galleries, sorted by name. */
export async function listGalleries(callApi) {
  const galleries = [];
  let next = null;
  do {
    const page = await callApi({ path: "v1/galleries", query: { cursor: next } });
    galleries.push(...page.items);
    next = page.next;
  } while (next);
  return galleries.sort((a, b) => a.name.localeCompare(b.name));
}
