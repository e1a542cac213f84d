// Small previews, made one at a time, so a big folder stays light.

import { element } from "./dom.js";
import { extensionOf, kindOf } from "./pictures.js";

const SHORTER_SIDE = 360;
const previews = new WeakMap();
const pictureOf = new WeakMap();
let lastInLine = Promise.resolve();

async function shrink(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, SHORTER_SIDE / Math.min(bitmap.width, bitmap.height));
  const canvas = new OffscreenCanvas(Math.ceil(bitmap.width * scale), Math.ceil(bitmap.height * scale));
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, canvas.width, canvas.height); // the model, too, sees transparency as white
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  bitmap.close();
  return canvas.convertToBlob({ type: "image/jpeg", quality: 0.8 });
}

/** Resolves to a small JPEG, or to null if the browser can't read the format. */
export function previewOf(file) {
  if (!previews.has(file)) {
    lastInLine = lastInLine.then(() => shrink(file)).catch(() => null);
    previews.set(file, lastInLine);
  }
  return previews.get(file);
}

async function fill(frame) {
  const { name, file, preview } = pictureOf.get(frame);
  const showFormat = () => Object.assign(frame, { textContent: extensionOf(name).toUpperCase(), title: `${name}: no preview in this browser` });
  const controls = Boolean(frame.closest(".turn"));
  if (kindOf(name) === "recording") {
    return controls ? frame.append(element("audio", { src: URL.createObjectURL(file), ariaLabel: name, controls, onerror: showFormat })) : showFormat();
  }
  if (kindOf(name) === "clip") {
    return frame.append(element("video", { src: URL.createObjectURL(file), ariaLabel: name, muted: true, controls, onerror: showFormat }));
  }
  const jpeg = file ? await previewOf(file) : preview;
  if (!jpeg) return showFormat();
  const src = URL.createObjectURL(jpeg);
  frame.append(element("img", { src, alt: name, draggable: false, onload: () => URL.revokeObjectURL(src) }));
}

const observer = new IntersectionObserver((changes) => {
  for (const { target, isIntersecting } of changes) {
    if (!isIntersecting) continue;
    observer.unobserve(target);
    fill(target);
  }
});

/** A frame for `{name, file}` or `{name, preview}`, which is filled when it comes into view. */
export function thumbnail(picture) {
  const frame = element("div", { className: "thumb", title: picture.name });
  pictureOf.set(frame, picture);
  observer.observe(frame);
  return frame;
}
