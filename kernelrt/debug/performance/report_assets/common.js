// The report's data, the UI state, and number formatting. Names are inserted only as text nodes, never as HTML.

const data = JSON.parse(document.getElementById("data").textContent);
const getElement = (id) => document.getElementById(id);

const state = {
  clock: data.clocks[0],
  view: [0, data.clocks[0].end], // nanoseconds
  selected: null, // a task index
  operator: null,
  filter: "",
};
const listeners = [];

/** Call `update` now, and whenever one of these keys of the state changes. */
function subscribe(keys, update) {
  listeners.push({ keys, update });
  update();
}

function updateState(changes) {
  Object.assign(state, changes);
  for (const { keys, update } of listeners) if (keys.some((key) => key in changes)) update();
}

/** For each task, whether it matches the selected operator and every word of the filter. */
let matches = [];
const searchTexts = data.tasks.map((task) =>
  [task.operator, task.summary, task.device, task.stream, task.result, ...task.nodes].join("\n").toLowerCase(),
);
subscribe(["operator", "filter"], () => {
  const words = state.filter.toLowerCase().split(/\s+/);
  matches = data.tasks.map(
    (task, index) =>
      (state.operator ?? task.operator) === task.operator && words.every((word) => searchTexts[index].includes(word)),
  );
});

function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function createList(names) {
  const node = createElement("ul");
  for (const name of names) node.append(createElement("li", {}, name));
  return node;
}

// ---- Colours, as names of CSS custom properties

const SERIES_COUNT = 7;
const getSeriesColour = (rank) => (rank < SERIES_COUNT ? `--series-${rank}` : "--other");
const operatorColours = new Map(data.operators.map((operator, rank) => [operator, getSeriesColour(rank)]));
const getTaskColour = (index) => operatorColours.get(data.tasks[index].operator);

function setBackground(node, colour) {
  node.style.background = `var(${colour})`;
  return node;
}

const createLabel = (colour, text) =>
  createElement("span", {}, setBackground(createElement("i", { className: "swatch" }), colour), text);

// ---- Numbers

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const findMax = (numbers) => numbers.reduce((max, number) => Math.max(max, number), -Infinity);
const findMin = (numbers) => numbers.reduce((min, number) => Math.min(min, number), Infinity);
const numberFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 6 });
const formatNumber = (number) => numberFormat.format(number);
const formatRounded = (number) => formatNumber(number >= 100 ? Math.round(number) : Number(number.toPrecision(3)));
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;

/** Return a formatter that picks the unit for its number, or for `reference`, in which case it does not round. */
const createUnitFormatter = (base, units) => (number, reference) => {
  const power = Math.min(
    Math.max(Math.floor(Math.log(reference ?? number) / Math.log(base) + 1e-9), 0),
    units.length - 1,
  );
  return `${(reference === undefined ? formatRounded : formatNumber)(number / base ** power)} ${units[power]}`;
};
const formatNanoseconds = createUnitFormatter(1000, ["ns", "µs", "ms", "s"]);
const formatSeconds = (seconds) => formatNanoseconds(seconds * 1e9);
const formatBytes = createUnitFormatter(1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
const formatFlops = createUnitFormatter(1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"]);

/** Return `cost[key]` per second, in billions, or null if the cost has no time or no such work. */
const computeRate = (cost, key) => (cost?.seconds && cost[key] ? cost[key] / cost.seconds / 1e9 : null);

// ---- Task descriptions

const formatTaskTitle = (index) => `Task ${index} · ${data.tasks[index].operator} · ${data.tasks[index].result}`;

function formatCost(index) {
  const cost = state.clock.costs[index],
    { runs } = data.tasks[index];
  if (!cost?.seconds) return cost ? "Only the simulation needs it" : "No estimate";
  const rates = [
    ["flops", "GFLOP/s"],
    ["bytes", "GB/s"],
  ].filter(([key]) => cost[key]);
  const time = formatSeconds(cost.seconds) + (runs > 1 ? ` in ${formatCount(runs, "run")}` : "");
  return [time, ...rates.map(([key, unit]) => `${formatRounded(computeRate(cost, key))} ${unit}`)].join(" · ");
}

const MAX_TOOLTIP_NAMES = 4;

function truncateNames(nodes) {
  const omittedCount = nodes.length - MAX_TOOLTIP_NAMES;
  return [
    ...nodes.slice(0, MAX_TOOLTIP_NAMES),
    ...(omittedCount > 0 ? [`and ${formatNumber(omittedCount)} more`] : []),
  ];
}

const formatTaskLines = (index, detail = formatCost(index)) => [
  formatTaskTitle(index),
  detail,
  ...truncateNames(data.tasks[index].nodes),
];
