// Plots each task's FLOP rate against its FLOPs per byte, below the peak rates. Both axes are logarithmic.

const ROOFLINE_HEIGHT = 310,
  MAX_DOT_RADIUS = 9,
  MIN_DOT_RADIUS = 2; // pixels
const MAX_DECADES = 5; // below the peak rate; a slower task is drawn on the axis
const compactFormat = new Intl.NumberFormat("en", { notation: "compact" });

/** Return a logarithmic scale that maps `values` to the pixels `from` to `to`, with a mark at each power of ten. */
function createLogScale(values, from, to) {
  const high = Math.ceil(Math.log10(findMax(values) * 1.2));
  const low = Math.max(Math.floor(Math.log10(findMin(values))), high - 1 - MAX_DECADES);
  const toPixel = (value) => from + ((to - from) * Math.max(Math.log10(value) - low, 0)) / (high - low);
  const powers = Array.from({ length: high - low + 1 }, (_, index) => 10 ** (low + index));
  return {
    toPixel,
    low: 10 ** low,
    high: 10 ** high,
    marks: powers.map((power) => [toPixel(power), compactFormat.format(power)]),
  };
}

function drawRoofline(plotter) {
  const dots = state.clock.costs.flatMap((cost, task) =>
    computeRate(cost, "flops") && cost.bytes
      ? [{ task, cost, intensity: cost.flops / cost.bytes, rate: computeRate(cost, "flops") }]
      : [],
  );
  if (!dots.length) return plotter.drawText("No task of this run does arithmetic.", 0, plotter.height / 2);
  const roofs = state.clock.peakRates.map((each) => ({
    peak: each.flops_per_second / 1e9,
    slope: each.bytes_per_second / 1e9,
  }));
  const left = 58,
    right = plotter.width - 10,
    top = 22,
    bottom = plotter.height - 36;
  const ridgeBounds = roofs.flatMap(({ peak, slope }) => [peak / slope / 4, (peak / slope) * 4]);
  const x = createLogScale([...dots.map((dot) => dot.intensity), ...ridgeBounds], left, right);
  const y = createLogScale(
    [...dots.map((dot) => dot.rate), ...roofs.flatMap(({ peak }) => [peak / 10, peak * 1.3])],
    bottom,
    top,
  );
  plotter.drawHorizontalGrid(y.marks, left, right);
  plotter.drawVerticalGrid(x.marks, top, bottom);
  plotter.drawText("GFLOP/s", left - 6, 6, "right");
  plotter.drawText("FLOPs per byte", (left + right) / 2, plotter.height - 7, "center");

  const maxSeconds = findMax(dots.map(({ cost }) => cost.seconds));
  for (const dot of dots.sort((a, b) => b.cost.seconds - a.cost.seconds)) {
    const radius = Math.max(MAX_DOT_RADIUS * Math.sqrt(dot.cost.seconds / maxSeconds), MIN_DOT_RADIUS);
    const centreX = x.toPixel(dot.intensity),
      centreY = y.toPixel(dot.rate);
    const context = plotter.setColour(getTaskColour(dot.task), matches[dot.task] ? 0.7 : DIMMED_OPACITY / 2);
    context.beginPath();
    context.arc(centreX, centreY, radius, 0, 2 * Math.PI);
    context.fill();
    const describe = () =>
      formatTaskLines(dot.task, `${formatCost(dot.task)} · ${formatRounded(dot.intensity)} FLOPs per byte`);
    plotter.addHitTarget([centreX - radius, centreY - radius, 2 * radius, 2 * radius], dot.task, describe);
  }
  for (const { peak, slope } of roofs) {
    const startIntensity = Math.max(x.low, y.low / slope);
    const corners = [
      [startIntensity, startIntensity * slope],
      [peak / slope, peak],
      [x.high, peak],
    ];
    plotter.drawLine(
      corners.map(([intensity, height]) => [x.toPixel(intensity), y.toPixel(height)]),
      "--text",
      1.5,
    );
  }
}

function showRoofline() {
  attachChart(getElement("roofline"), ["clock", "selected", "operator", "filter"], () => ROOFLINE_HEIGHT, drawRoofline);
  subscribe(["clock"], () => {
    const peakRates = state.clock.peakRates.map(
      ({ device, flops_per_second: flops, bytes_per_second: bytes, source }) =>
        `Ceilings${state.clock.isEstimate ? ` as stated for ${device}` : ""}: ` +
        `${formatRounded(flops / 1e9)} GFLOP/s and ${formatRounded(bytes / 1e9)} GB/s (${source}).`,
    );
    getElement("roofline-note").textContent = [
      ...(peakRates.length ? peakRates : ["The device states no ceilings."]),
      "A dot's area is its task's time.",
      state.clock.isEstimate
        ? "Data that stays on the chip can put one above the slope."
        : "Data in a cache, integers and Winograd's algorithm can put one above the line.",
    ].join(" ");
  });
}
