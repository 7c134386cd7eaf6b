// An interactive mesh viewer with orbit controls for the pointer and the keyboard.

import { prepareContext, clamp, redrawOnResize, getThemeColour } from "./dom.js";
import { createOrbitCamera } from "./geometry.js";
import { drawMesh } from "./renderer.js";

const DEFAULT_VIEW = { yaw: -22, pitch: 3, zoom: 1, pan: [0, 0] };
export const FRONTAL_VIEW = { yaw: 0, pitch: 0, zoom: 1 };
const [MIN_ZOOM, MAX_ZOOM] = [0.5, 12];
const DEGREES_PER_PX = 0.4;
const DRAG_THRESHOLD_PX = 5;
const YAW_ANIMATION = { amplitudeDegrees: 38, periodMs: 7000, periods: 2 };
export const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** The view state: `yaw` and `pitch` in degrees, `zoom` and `pan`. Fires "change"; viewers that share one rotate together. */
export class Orbit extends EventTarget {
  isAnimating = false;
  #animationFrameId = 0;

  constructor(defaultView = {}) {
    super();
    this.defaultView = { ...DEFAULT_VIEW, ...defaultView };
    Object.assign(this, this.defaultView);
  }

  /** Sets the view, clamped to its limits, and stops the animation. */
  setView({ yaw = this.yaw, pitch = this.pitch, zoom = this.zoom, pan = this.pan } = {}) {
    cancelAnimationFrame(this.#animationFrameId);
    const maxPan = Math.max(zoom - 1, 0) / 2; // Zooming out centres the mesh again.
    this.#update({ yaw, pitch: clamp(pitch, -85, 85), zoom, pan: pan.map((offset) => clamp(offset, -maxPan, maxPan)), isAnimating: false });
  }

  /** Multiplies the zoom by `factor`. The point `anchor`, in fractions of the viewport from its centre, stays in place. */
  zoomBy(factor, anchor = [0, 0]) {
    const zoom = clamp(this.zoom * factor, MIN_ZOOM, MAX_ZOOM);
    this.setView({ zoom, pan: anchor.map((position, axis) => position + ((this.pan[axis] - position) * zoom) / this.zoom) });
  }

  /** Oscillates the yaw, starting from the default view. */
  startAnimation() {
    this.setView(this.defaultView);
    const [startMs, phase] = [performance.now(), Math.asin(this.yaw / YAW_ANIMATION.amplitudeDegrees)];
    const renderFrame = () => {
      const periods = Math.min((performance.now() - startMs) / YAW_ANIMATION.periodMs, YAW_ANIMATION.periods);
      const yaw = YAW_ANIMATION.amplitudeDegrees * Math.sin(phase + 2 * Math.PI * periods);
      this.#update({ yaw, isAnimating: periods < YAW_ANIMATION.periods });
      if (this.isAnimating) this.#animationFrameId = requestAnimationFrame(renderFrame);
    };
    renderFrame();
  }

  /** Restores the default view for a new mesh, and animates it to show that it rotates, unless reduced motion is preferred. */
  resetView() {
    if (matchMedia("(prefers-reduced-motion: reduce)").matches) this.setView(this.defaultView);
    else this.startAnimation();
  }

  #update(values) {
    Object.assign(this, values);
    this.dispatchEvent(new Event("change"));
  }
}

/** Draws `mesh`, which may be a group's scene, on a canvas, at most once per animation frame. */
export class Viewer {
  mesh = null;
  shading = "textured";
  /** Each click handler receives (x, y) in CSS pixels. Each draw handler receives the 2D context, to draw over the mesh. */
  clickHandlers = [];
  drawHandlers = [];
  #isRedrawQueued = false;

  constructor(canvas, orbit = new Orbit()) {
    Object.assign(this, { canvas, orbit });
    orbit.addEventListener("change", () => this.redraw());
    redrawOnResize(canvas, () => this.redraw());
    canvas.addEventListener("pointerdown", (event) => event.isPrimary && !event.button && this.#startDrag(event));
    canvas.addEventListener("keydown", (event) => this.#handleKey(event));
    canvas.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
  }

  get camera() {
    return createOrbitCamera(this.mesh, this.orbit, this.canvas.clientWidth, this.canvas.clientHeight);
  }

  /** Assigns `mesh`, `shading` or both, and redraws. */
  update(changes) {
    Object.assign(this, changes).redraw();
  }

  redraw() {
    if (this.#isRedrawQueued) return;
    this.#isRedrawQueued = true;
    requestAnimationFrame(() => {
      this.#isRedrawQueued = false;
      const context = prepareContext(this.canvas, Math.min(devicePixelRatio, 2));
      if (!context || !this.mesh) return;
      drawMesh(context, this.mesh, this.camera, this.shading, getThemeColour("text"));
      for (const handler of this.drawHandlers) handler(context);
    });
  }

  #startDrag(downEvent) {
    const { canvas, orbit } = this;
    const { yaw, pitch } = orbit;
    let isDragging = false;
    orbit.setView();
    canvas.setPointerCapture(downEvent.pointerId);
    canvas.onpointermove = ({ clientX, clientY }) => {
      const [deltaX, deltaY] = [clientX - downEvent.clientX, clientY - downEvent.clientY];
      isDragging ||= Math.hypot(deltaX, deltaY) > DRAG_THRESHOLD_PX;
      if (isDragging) orbit.setView({ yaw: yaw + deltaX * DEGREES_PER_PX, pitch: pitch + deltaY * DEGREES_PER_PX });
    };
    canvas.onpointerup = canvas.onpointercancel = ({ type, clientX, clientY }) => {
      canvas.onpointermove = canvas.onpointerup = canvas.onpointercancel = null;
      const { left, top } = canvas.getBoundingClientRect();
      if (!isDragging && type === "pointerup" && this.mesh) for (const handler of this.clickHandlers) handler(clientX - left, clientY - top);
    };
  }

  #handleKey(event) {
    const { orbit } = this;
    const [deltaX, deltaY] = (!event.shiftKey && ARROW_DIRECTIONS[event.key]) || [];
    const zoom = { "+": 1.15, "=": 1.15, "-": 1 / 1.15 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (deltaX !== undefined) orbit.setView({ yaw: orbit.yaw + 5.5 * deltaX, pitch: orbit.pitch + 3 * deltaY });
    else if (zoom) orbit.zoomBy(zoom);
    else if (event.key === "Home") orbit.setView(orbit.defaultView);
    else return;
    event.preventDefault();
  }

  /** Zooms only when the canvas has focus or on a pinch gesture, so that it never blocks page scrolling. */
  #handleWheel(event) {
    if (document.activeElement !== this.canvas && !event.ctrlKey) return;
    event.preventDefault();
    const anchor = [event.offsetX / this.canvas.clientWidth - 0.5, event.offsetY / this.canvas.clientHeight - 0.5];
    this.orbit.zoomBy(Math.exp(-clamp(event.deltaY, -40, 40) / 300), anchor);
  }
}
