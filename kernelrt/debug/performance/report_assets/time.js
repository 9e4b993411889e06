// The timeline and the memory map, which share one axis of time.

const LANE_HEIGHT = 22,
  AXIS_HEIGHT = 22,
  MAP_HEIGHT = 190; // pixels
const CHARACTER_WIDTH = 6.2; // pixels; an upper bound on the average character width of a label
const MIN_VIEW_LENGTH = 100; // nanoseconds
const MIN_DRAG_DISTANCE = 4; // pixels; a shorter movement is a click
const MAX_FULL_HEIGHT_LANES = 16; // with more lanes, each has half the height

const isNarrow = () => document.documentElement.clientWidth < 600;
const hasSeveralDevices = new Set(data.tasks.map((task) => task.device)).size > 1;
const getPlotLeft = () =>
  Math.max(64, 12 + CHARACTER_WIDTH * findMax(state.clock.lanes.map((lane) => formatLaneLabel(lane).length)));
const getLaneHeight = () => (state.clock.lanes.length > MAX_FULL_HEIGHT_LANES ? LANE_HEIGHT / 2 + 1 : LANE_HEIGHT);

/** Draw the time axis. Return a function that draws a span and returns its box, or null if it is out of view. */
function drawTimeAxis(plotter) {
  const [from, to] = state.view,
    left = getPlotLeft(),
    scale = (plotter.width - left) / Math.max(to - from, 1);
  const x = (time) => left + (Math.min(Math.max(time, from), to) - from) * scale;
  const marks = computeTicks(from, to, (plotter.width - left) / 80).map((time) => [
    x(time),
    formatNanoseconds(time, to),
  ]);
  plotter.drawVerticalGrid(marks, 0, plotter.height - AXIS_HEIGHT);
  return (start, end, top, height, task, describe) => {
    if (end < from || start > to) return null;
    const width = x(end) - x(start),
      isHighlighted = task === null || matches[task];
    const box = [x(start), top, width > 3 ? width - 1 : Math.max(width, 0.5), height];
    plotter
      .setColour(task === null ? "--outside" : getTaskColour(task), isHighlighted ? 1 : DIMMED_OPACITY)
      .fillRect(...box);
    plotter.addHitTarget(box, task, describe);
    return box;
  };
}

function formatLaneLabel({ device, name }) {
  const short = isNarrow() || hasSeveralDevices ? name.replace(/ (stream|kernels)$/, "") : name;
  return device !== "host" && hasSeveralDevices ? `${isNarrow() ? device.split(":")[0] : device} ${short}` : short;
}

function drawTimeline(plotter) {
  const drawSpan = drawTimeAxis(plotter),
    height = getLaneHeight();
  state.clock.lanes.forEach((lane, row) => {
    plotter.drawText(formatLaneLabel(lane), getPlotLeft() - 6, (row + 0.5) * height, "right");
    for (const [start, end, task, nodes] of lane.spans) {
      const describe = () => {
        const interval = `${formatNanoseconds(end - start)} from ${formatNanoseconds(start)}`;
        if (task !== null)
          return formatTaskLines(task, `${interval}, on ${lane.name}`).toSpliced(2, 0, formatCost(task));
        return [
          nodes.length ? "Outside kernels, with these nodes in NumPy" : "Outside kernels",
          interval,
          ...truncateNames(nodes),
        ];
      };
      const box = drawSpan(start, end, row * height + 2, height - 4, task, describe);
      const label =
        box?.[2] > 30 && height === LANE_HEIGHT && task !== null && matches[task] && data.tasks[task].operator;
      if (label && plotter.context.measureText(label).width < box[2] - 6) {
        plotter.drawText(label, box[0] + 4, (row + 0.5) * height, "left", "--card");
      }
    }
  });
}

function drawMemory(plotter) {
  if (!state.clock.tensors.length)
    return plotter.drawText("This run keeps no intermediate tensors.", 0, plotter.height / 2);
  const tensors = state.clock.tensors.filter(([start, end]) => end >= state.view[0] && start <= state.view[1]);
  const bottom = plotter.height - AXIS_HEIGHT,
    top = findMax([1, ...tensors.map(([, , , offset, bytes]) => offset + bytes)]),
    scale = (bottom - 8) / top;
  const marks = computeTicks(0, top, 5, true).map((address) => [bottom - address * scale, formatBytes(address, top)]);
  plotter.drawHorizontalGrid(marks, getPlotLeft(), plotter.width);
  const drawSpan = drawTimeAxis(plotter);
  for (const [start, end, task, offset, bytes] of tensors) {
    const height = bytes * scale;
    const describe = () =>
      formatTaskLines(task, `${formatBytes(bytes)} at ${formatNumber(offset)}, for ${formatNanoseconds(end - start)}`);
    drawSpan(
      start,
      end,
      bottom - (offset + bytes) * scale,
      height > 3 ? height - 1 : Math.max(height, 0.5),
      task,
      describe,
    );
  }
}

/** Show `length` nanoseconds from `start`, clamped to the duration of the run. */
function setViewRange(start, length) {
  const clampedLength = Math.min(Math.max(length, MIN_VIEW_LENGTH), state.clock.end);
  const from = Math.min(Math.max(start + (length - clampedLength) / 2, 0), state.clock.end - clampedLength);
  updateState({ view: [from, from + clampedLength] });
}

const getViewLength = () => state.view[1] - state.view[0];
const pan = (fraction) => setViewRange(state.view[0] + fraction * getViewLength(), getViewLength());
const zoom = (factor, centre = 0.5) =>
  setViewRange(state.view[0] + centre * (1 - factor) * getViewLength(), factor * getViewLength());

function enablePanAndZoom(canvas) {
  const toFraction = (pixels) => pixels / (canvas.clientWidth - getPlotLeft());
  let lastX = null,
    isDragged = false;
  canvas.addEventListener("pointerdown", (event) => {
    [lastX, isDragged] = [event.clientX, false];
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!canvas.hasPointerCapture(event.pointerId)) return;
    if ((isDragged ||= Math.abs(event.clientX - lastX) >= MIN_DRAG_DISTANCE)) {
      pan(toFraction(lastX - event.clientX));
      lastX = event.clientX;
    }
  });
  canvas.addEventListener("click", (event) => isDragged && event.stopImmediatePropagation());
  canvas.addEventListener("dblclick", (event) => zoom(1 / 4, toFraction(event.offsetX - getPlotLeft())));
  canvas.addEventListener(
    "wheel",
    (event) => {
      if (event.ctrlKey || event.metaKey) zoom(Math.exp(event.deltaY / 200), toFraction(event.offsetX - getPlotLeft()));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) pan(toFraction(event.deltaX));
      else return;
      event.preventDefault();
    },
    { passive: false },
  );
}

function showTimeCharts() {
  const keys = ["clock", "view", "selected", "operator", "filter"];
  [getElement("timeline"), getElement("memory")].forEach(enablePanAndZoom);
  attachChart(
    getElement("timeline"),
    keys,
    () => state.clock.lanes.length * getLaneHeight() + AXIS_HEIGHT + 4,
    drawTimeline,
  );
  attachChart(getElement("memory"), keys, () => (state.clock.tensors.length ? MAP_HEIGHT : AXIS_HEIGHT), drawMemory);
  const buttons = [
    ["←", "Earlier", () => pan(-0.5)],
    ["→", "Later", () => pan(0.5)],
    ["−", "Zoom out", () => zoom(2)],
    ["+", "Zoom in", () => zoom(0.5)],
    ["All", "Show the whole run", () => setViewRange(0, state.clock.end)],
  ];
  getElement("zoom").append(
    ...buttons.map(([text, title, onclick]) => createElement("button", { title, ariaLabel: title, onclick }, text)),
  );
  const legendEntries = data.operators
    .slice(0, SERIES_COUNT)
    .map((operator) => createLabel(operatorColours.get(operator), operator));
  getElement("legend").append(
    ...legendEntries,
    ...(data.operators.length > SERIES_COUNT ? [createLabel("--other", "others")] : []),
  );
  subscribe(["clock"], () => {
    getElement("time-note").textContent = [
      !state.clock.isEstimate && data.repeats > 1
        ? "These two charts show the one run that was nearest to the medians."
        : "",
      state.clock.isTruncated
        ? `Only the first ${formatNanoseconds(state.clock.end)} are drawn; the tables count the whole run.`
        : "",
      "Each block of the map is a tensor at its offset in its task list's arena, coloured as the task that writes it.",
      data.clocks.length > 1
        ? "The arena is the simulation's, which also holds copies that the chip would not make."
        : "",
      "Double-click or Ctrl+scroll to zoom, drag to move, and click for a task's nodes.",
    ].join(" ");
  });
}
