// Code shared by the charts. They use canvases, which stay fast with a hundred thousand shapes.

const DIMMED_OPACITY = 0.15; // the opacity of a task that the filter excludes
const HIT_TOLERANCE = 2; // how many pixels the pointer may miss a thin shape by

/** Draws on a canvas in CSS pixels, and records the bounding boxes of shapes for hit testing. */
class Plotter {
  constructor(canvas, height) {
    this.width = canvas.clientWidth;
    this.height = height;
    canvas.style.height = `${height}px`;
    canvas.width = Math.round(this.width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    this.style = getComputedStyle(canvas);
    this.context = canvas.getContext("2d");
    this.context.scale(devicePixelRatio, devicePixelRatio);
    this.context.font = `${this.style.fontSize} ${this.style.fontFamily}`;
    this.context.textBaseline = "middle";
    this.colours = new Map();
    this.targets = [];
  }

  setColour(colour, opacity = 1) {
    if (!this.colours.has(colour)) this.colours.set(colour, this.style.getPropertyValue(colour));
    const { context } = this;
    context.fillStyle = context.strokeStyle = this.colours.get(colour);
    context.globalAlpha = opacity;
    return context;
  }

  drawText(text, x, y, align = "left", colour = "--quiet") {
    Object.assign(this.setColour(colour), { textAlign: align }).fillText(text, x, y);
  }

  drawLine(points, colour = "--line", width = 1) {
    const context = Object.assign(this.setColour(colour), { lineWidth: width });
    context.beginPath();
    for (const [x, y] of points) context.lineTo(x, y);
    context.stroke();
  }

  /** Draw horizontal grid lines, labelled on the left. Each of `marks` is [y, text]. */
  drawHorizontalGrid(marks, left, right) {
    for (const [y, text] of marks) {
      this.drawLine([
        [left, Math.round(y) + 0.5],
        [right, Math.round(y) + 0.5],
      ]);
      this.drawText(text, left - 6, y, "right");
    }
  }

  /** Draw vertical grid lines, labelled below. Each of `marks` is [x, text]. */
  drawVerticalGrid(marks, top, bottom) {
    for (const [x, text] of marks) {
      this.drawLine([
        [Math.round(x) + 0.5, top],
        [Math.round(x) + 0.5, bottom],
      ]);
      this.drawText(text, Math.min(x, this.width - this.context.measureText(text).width / 2), bottom + 11, "center");
    }
  }

  /** Register `box` for hit testing. `describe` returns the lines of its tooltip. */
  addHitTarget(box, task, describe) {
    this.targets.push({ box, task, describe });
  }

  findHitTarget(x, y) {
    const createHitTest =
      (tolerance) =>
      ({ box: [left, top, width, height] }) =>
        x >= left - tolerance && x <= left + width + tolerance && y >= top - tolerance && y <= top + height + tolerance;
    return this.targets.findLast(createHitTest(0)) ?? this.targets.findLast(createHitTest(HIT_TOLERANCE));
  }

  outlineSelected() {
    const context = Object.assign(this.setColour("--text"), { lineWidth: 2 });
    for (const { box, task } of this.targets) if (task !== null && task === state.selected) context.strokeRect(...box);
  }
}

/** Return about `count` round tick values from `low` to `high`. With `isBinary`, their step is a power of two. */
function computeTicks(low, high, count, isBinary = false) {
  const minStep = Math.max((high - low) / count, 1),
    power = 10 ** Math.floor(Math.log10(minStep));
  const step = isBinary ? 2 ** Math.ceil(Math.log2(minStep)) : power * [1, 2, 5, 10].find((n) => n * power >= minStep);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

function showTooltip(event, lines) {
  const tooltip = getElement("tooltip");
  tooltip.hidden = !lines;
  if (!lines) return;
  tooltip.replaceChildren(...lines.map((line) => createElement("div", {}, line)));
  tooltip.style.left = "0";
  const { width, height } = tooltip.getBoundingClientRect(),
    below = event.clientY + 16;
  const maxLeft = document.documentElement.clientWidth - width - 4;
  tooltip.style.left = `${Math.max(0, Math.min(event.clientX + 12, maxLeft))}px`;
  tooltip.style.top = `${below + height < innerHeight ? below : event.clientY - height - 12}px`;
}

/** Draw `canvas` now, and whenever one of the state's `keys`, its width or the colour scheme changes. */
function attachChart(canvas, keys, height, draw) {
  let plotter;
  const redraw = () => {
    draw((plotter = new Plotter(canvas, height())));
    plotter.outlineSelected();
  };
  subscribe(keys, redraw);
  new ResizeObserver(() => plotter.width === canvas.clientWidth || requestAnimationFrame(redraw)).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  canvas.addEventListener("pointermove", (event) =>
    showTooltip(event, plotter.findHitTarget(event.offsetX, event.offsetY)?.describe()),
  );
  canvas.addEventListener("pointerleave", (event) => showTooltip(event, null));
  canvas.addEventListener("click", (event) =>
    updateState({ selected: plotter.findHitTarget(event.offsetX, event.offsetY)?.task ?? null }),
  );
}
