// The heading, the summary and the selected task's panel, followed by the calls that render the page.

function buildSummaryCards() {
  const { isEstimate, total, costs } = state.clock;
  const formatRate = (key, unit) =>
    computeRate(total, key) ? `${formatRounded(computeRate(total, key))} ${unit}` : "";
  const runCountText = data.repeats > 1 ? `the median of ${formatNumber(data.repeats)} runs` : "one run";
  const times = isEstimate
    ? [
        ["Run, estimated", formatSeconds(total.seconds), "from a cost model"],
        ["Simulation", formatSeconds(data.clocks.at(-1).total.seconds), "measured on the host"],
      ]
    : [
        ["Run, measured", formatSeconds(total.seconds), runCountText],
        [
          "Outside kernels",
          formatSeconds(data.outsideSeconds),
          `${formatPercent(data.outsideSeconds / total.seconds)} of the run`,
        ],
      ];
  return [
    ...times,
    ["Arithmetic", formatFlops(total.flops), formatRate("flops", "GFLOP/s")],
    ["Read and written", formatBytes(total.bytes), formatRate("bytes", "GB/s")],
    [
      data.clocks.length > 1 ? "Arena, simulation's" : "Arena",
      formatBytes(data.arenaBytes),
      `and ${formatBytes(data.weightBytes)} of weights`,
    ],
    [
      "Tasks",
      formatNumber(costs.filter((cost) => !isEstimate || cost?.seconds).length),
      `from ${formatCount(data.nodeCount, "node")}`,
    ],
  ];
}

function formatCaveat() {
  const listDevices = (areEstimated) => {
    const tasks = data.tasks.filter((_, index) => areEstimated === Boolean(data.clocks[0].costs[index]));
    return [...new Set(tasks.map((task) => task.device))].join(" and ");
  };
  if (state.clock.isEstimate) {
    const excluded = listDevices(false) ? `, and the tasks on ${listDevices(false)}` : "";
    return (
      `Simulated: ${listDevices(true)}. These times are a cost model's estimates for the chip. ` +
      `They leave out copies to and from the host${excluded}.`
    );
  }
  return [
    data.clocks.length > 1 && `Simulated: ${listDevices(true)}. These times are the simulation's, not the chip's.`,
    ...data.warnings,
  ]
    .filter(Boolean)
    .join(" ");
}

function showSummary() {
  document.title = `${data.title} · kernelrt report`;
  getElement("title").textContent = data.title;
  const devices = new Set(data.placement.map(({ device }) => device));
  getElement("setting").textContent = [
    ...devices,
    formatCount(data.threads, "thread"),
    ...truncateNames(data.inputs),
  ].join(" · ");
  const buttons = data.clocks.map((clock) =>
    createElement(
      "button",
      { onclick: () => updateState({ clock, view: [0, clock.end] }) },
      clock.isEstimate ? "Estimated on the chip" : "Measured on the host",
    ),
  );
  getElement("clocks").append(...buttons);
  getElement("clocks").hidden = data.clocks.length === 1;
  subscribe(["clock"], () => {
    buttons.forEach((button, position) => (button.ariaPressed = data.clocks[position] === state.clock));
    getElement("caveat").textContent = formatCaveat();
    getElement("caveat").hidden = !formatCaveat();
    getElement("summary").replaceChildren(
      ...buildSummaryCards().map(([name, ...texts]) =>
        createElement("div", {}, createElement("dt", {}, name), ...texts.map((text) => createElement("dd", {}, text))),
      ),
    );
  });
}

/** Scroll to the timeline, and zoom to the task's first span with a margin on each side. */
function revealSpan([start, end]) {
  setViewRange(start - 4 * (end - start), 9 * (end - start));
  getElement("timeline").closest("section").scrollIntoView();
}

function showSelectedTask() {
  const { selected, clock } = state,
    task = data.tasks[selected];
  getElement("selected").hidden = selected === null;
  if (selected === null) return;
  const span = clock.lanes.flatMap(({ spans }) => spans.find(([, , index]) => index === selected) ?? []);
  const buttons = createElement(
    "div",
    { className: "buttons" },
    createElement("button", { hidden: !span.length, onclick: () => revealSpan(span) }, "Find on the timeline"),
    createElement("button", { onclick: () => updateState({ selected: null }) }, "Close"),
  );
  getElement("selected").replaceChildren(
    createElement("div", { className: "heading" }, createElement("h2", {}, formatTaskTitle(selected)), buttons),
    createElement("p", {}, `${formatCost(selected)} · ${task.device}, ${task.stream} stream · ${task.summary}`),
    createList(task.nodes),
  );
}

showSummary();
showTimeCharts();
showOperators();
showRoofline();
data.tiles.forEach(showTiles);
showPlacement();
showTasks();
subscribe(["selected", "clock"], showSelectedTask);
addEventListener("keydown", (event) => event.key === "Escape" && updateState({ selected: null }));
