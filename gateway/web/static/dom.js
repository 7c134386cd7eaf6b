// DOM helpers. Strings are always inserted as text, never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

/** Creates an element. Entries of `properties` with a dash in their name are set as attributes. */
export function createElement(tag, properties = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) node.setAttribute(name, value);
    else node[name] = value;
  }
  node.append(...children);
  return node;
}

/** Wraps user text in <bdi>, so that right-to-left characters in it cannot reorder the surrounding words. */
export const createBidiText = (text) => createElement("bdi", { title: text }, text);

export const getCheckedValue = (group) => group.querySelector(":checked").value;

export const formatCount = (count, singular, plural = `${singular}s`) => `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;

export const formatPercent = (fraction) => `${Number((100 * fraction).toPrecision(2))}%`;

export const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

/** Calls `handler` instead of submitting the form. */
export function onSubmit(form, handler) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    handler();
  });
}

/** Resolves to the value of the button that closed the dialog, or to "" after Escape. */
export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

/** Returns the cleared 2D context in CSS pixels, with `scale` canvas pixels per CSS pixel; null if the canvas is hidden. */
export function prepareContext(canvas, scale) {
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((side) => Math.round(side * scale));
  if (!width || !height) return null;
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d");
  context.setTransform(scale, 0, 0, scale, 0, 0);
  context.clearRect(0, 0, width, height);
  return context;
}

/** Returns a canvas with the bitmap `image`, scaled so that its longer side is `sidePx`. */
export function createScaledCanvas(image, sidePx) {
  const scale = sidePx / Math.max(image.width, image.height);
  const canvas = createElement("canvas", { width: Math.ceil(image.width * scale), height: Math.ceil(image.height * scale) });
  Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" }).drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas;
}

/** Calls `draw` whenever the canvas changes size or the colour scheme changes. */
export function redrawOnResize(canvas, draw) {
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}

export const getThemeColour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Starts a browser download of `blob` with the file name `name`. */
export function saveBlob(blob, name) {
  const href = URL.createObjectURL(blob);
  createElement("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
