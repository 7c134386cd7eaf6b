// Decodes photos for display.

import { sendRequest } from "./api.js";

const bitmaps = new WeakMap();

/**
 * Resolves to a bitmap of `file` with EXIF orientation applied, or to null if it is not an image.
 * The server converts a format that the browser lacks, such as HEIC; that bitmap may be smaller than the photo.
 */
export function loadBitmap(file) {
  const convert = () => sendRequest({ method: "POST", path: "v1/preview", field: "image", files: [file], saveAs: "preview.jpg" });
  if (!bitmaps.has(file)) {
    const bitmap = createImageBitmap(file).catch(async () => (isImage(file) ? createImageBitmap(await convert()) : null));
    bitmaps.set(file, bitmap.catch(() => null));
  }
  return bitmaps.get(file);
}

export const isImage = ({ name, type }) => type.startsWith("image/") || /\.(jpe?g|jpe|jfif|mpo|png|webp|avif|hei[cf]|hif|tiff?|bmp|gif|p[gpn]m)$/i.test(name);
export const isVideo = ({ name, type }) => type.startsWith("video/") || /\.(mp4|m4v|mov|3gp|webm|mkv|avi|mpe?g|m2?ts|ts)$/i.test(name);
export const isSinglePhoto = (files) => files.length === 1 && isImage(files[0]);
