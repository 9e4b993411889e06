// The tables of operators and tasks, and the placement.

const PAGE_SIZE = 100; // rows rendered initially, so that a table of thousands of tasks opens quickly
const collator = new Intl.Collator("en", { numeric: true });

/** A sortable table. Each column has a `heading`, a `value` function, and optionally `show` to render that value. */
class Table {
  constructor(table, heading, onSelect) {
    Object.assign(this, { table, heading, onSelect, isDescending: true });
  }

  show(columns, rows, isCurrent, limit = Infinity) {
    const sortColumn = columns.find(({ heading }) => heading === this.heading) ?? columns.find(({ isTime }) => isTime);
    const compare = sortColumn.isText ? collator.compare : (a, b) => (a ?? -1) - (b ?? -1);
    const sorted = rows
      .map((row) => [sortColumn.value(row), row])
      .sort(([a], [b]) => compare(a, b) * (this.isDescending ? -1 : 1));
    const getClassName = (column) => column.className ?? (column.isText ? "" : "number");
    const headings = columns.map((column, position) => {
      const onclick = () => {
        this.isDescending = column === sortColumn ? !this.isDescending : !column.isText && column.heading !== "#";
        this.heading = column.heading;
        this.show(columns, rows, isCurrent, limit);
        this.table.querySelectorAll("th button")[position].focus();
      };
      const ariaSort = column === sortColumn ? (this.isDescending ? "descending" : "ascending") : null;
      return createElement(
        "th",
        { className: getClassName(column), ariaSort },
        createElement("button", { onclick }, column.heading),
      );
    });
    this.lines = sorted.slice(0, limit).map(([, row]) => {
      const cells = columns.map((column) => {
        const value = column.value(row);
        return createElement(
          "td",
          { className: getClassName(column) },
          value === null ? "" : (column.show?.(value, row) ?? value),
        );
      });
      const onclick = () => this.onSelect(row),
        onkeydown = (event) => event.key === "Enter" && onclick();
      return [row, createElement("tr", { tabIndex: 0, onclick, onkeydown }, ...cells)];
    });
    const body = createElement("tbody", {}, ...this.lines.map(([, line]) => line));
    this.table.replaceChildren(createElement("thead", {}, createElement("tr", {}, ...headings)), body);
    (this.markCurrentRow = () => this.lines.forEach(([row, line]) => (line.ariaCurrent = isCurrent(row))))();
  }
}

function createFractionCell(fraction, { operator }) {
  const filled = setBackground(createElement("span"), operatorColours.get(operator) ?? "--outside");
  filled.style.width = formatPercent(fraction);
  return createElement("span", {}, formatPercent(fraction), createElement("span", { className: "bar" }, filled));
}

/** Return columns for rows with an `operator` and a `cost`. Streams overlap, so fractions use the sum of the tasks. */
function buildCostColumns() {
  const { isEstimate, costs } = state.clock;
  const all = sum(costs.map((cost) => cost?.seconds ?? 0)) + (isEstimate ? 0 : data.outsideSeconds);
  return [
    {
      heading: "Operator",
      isText: true,
      value: (row) => row.operator,
      show: (name) => createLabel(operatorColours.get(name) ?? "--outside", name),
    },
    {
      heading: isEstimate ? "Estimate" : "Time",
      isTime: true,
      value: ({ cost }) => cost?.seconds || null,
      show: formatSeconds,
    },
    { heading: "Share", value: ({ cost }) => cost?.seconds / all || null, show: createFractionCell },
    { heading: "GFLOP/s", value: ({ cost }) => computeRate(cost, "flops"), show: formatRounded },
    { heading: "GB/s", value: ({ cost }) => computeRate(cost, "bytes"), show: formatRounded },
  ];
}

function buildOperatorRows() {
  const rows = new Map();
  state.clock.costs.forEach((cost, index) => {
    if (!cost?.seconds) return;
    const { operator } = data.tasks[index];
    if (!rows.has(operator)) rows.set(operator, { operator, tasks: 0, cost: { seconds: 0, flops: 0, bytes: 0 } });
    rows.get(operator).tasks++;
    for (const key in cost) rows.get(operator).cost[key] += cost[key];
  });
  const outside = { operator: "outside kernels", tasks: null, cost: { seconds: data.outsideSeconds } };
  return [...rows.values(), ...(state.clock.isEstimate ? [] : [outside])];
}

function showOperators() {
  const isCurrent = (row) => row.operator === state.operator;
  const table = new Table(getElement("operators"), null, (row) =>
    updateState({ operator: row.tasks && !isCurrent(row) ? row.operator : null }),
  );
  const tasks = { heading: "Tasks", value: (row) => row.tasks, show: formatNumber };
  subscribe(["clock"], () => table.show([...buildCostColumns(), tasks], buildOperatorRows(), isCurrent));
  subscribe(["operator"], () => table.markCurrentRow());
}

function showTasks() {
  const isCurrent = (row) => row.index === state.selected;
  const table = new Table(getElement("tasks"), null, (row) =>
    updateState({ selected: isCurrent(row) ? null : row.index }),
  );
  const hasVariation = (value) => new Set(data.tasks.map(value)).size > 1;
  const optional = [
    { heading: "Runs", value: (row) => row.runs, show: formatNumber },
    { heading: "Device", isText: true, value: (row) => row.device },
    { heading: "Stream", isText: true, value: (row) => row.stream },
  ];
  const remaining = [
    ...optional.filter(({ value }) => hasVariation(value)),
    { heading: "Result", isText: true, value: (row) => row.result },
    { heading: "Nodes", isText: true, className: "wide", value: (row) => truncateNames(row.nodes).join(", ") },
  ];
  let limit = PAGE_SIZE;
  const update = () => {
    const all = data.tasks.map((task, index) => ({ ...task, index, cost: state.clock.costs[index] }));
    const rows = all.filter(({ index }) => matches[index]);
    table.show(
      [{ heading: "#", value: (row) => row.index }, ...buildCostColumns(), ...remaining],
      rows,
      isCurrent,
      limit,
    );
    const time = formatSeconds(sum(rows.map(({ cost }) => cost?.seconds ?? 0)));
    const matchPrefix = rows.length < all.length ? `${formatNumber(rows.length)} of ` : "",
      operatorSuffix = state.operator ? ` under ${state.operator}` : "";
    getElement("count").textContent =
      `${matchPrefix}${formatCount(all.length, "task")}${operatorSuffix}, which take ${time}.` +
      (rows.length > limit ? ` The first ${formatNumber(limit)} are listed.` : "");
    getElement("more").hidden = rows.length <= limit;
  };
  subscribe(["clock", "operator", "filter"], () => update((limit = PAGE_SIZE)));
  subscribe(["selected"], () => table.markCurrentRow());
  getElement("more").onclick = () => update((limit *= 4));
  getElement("filter").oninput = (event) => updateState({ filter: event.target.value });
}

function showPlacement() {
  data.placement.forEach(({ device, groups }, partitionIndex) => {
    for (const [reason, nodes] of groups) {
      const heading = createElement(
        "summary",
        {},
        `Part ${partitionIndex + 1} · `,
        createElement("b", {}, device),
        ` · ${formatCount(nodes.length, "node")}`,
      );
      if (reason) heading.append(createElement("span", {}, ` · declined by ${reason}`));
      const details = createElement("details", {}, heading);
      details.addEventListener("toggle", () => details.append(createList(nodes)), { once: true });
      getElement("placement").append(details);
    }
  });
  const nodesByDevice = new Map(data.placement.map(({ device }) => [device, new Set()]));
  for (const { device, groups } of data.placement) {
    for (const node of groups.flatMap(([, nodes]) => nodes)) nodesByDevice.get(device).add(node);
  }
  const counts = [...nodesByDevice].map(([device, nodes]) => `${formatCount(nodes.size, "node")} on ${device}`);
  const remaining = data.nodeCount - sum([...nodesByDevice.values()].map((nodes) => nodes.size));
  if (remaining > 0) counts.push(`${formatCount(remaining, "node")} with no task, such as constants and reshapes`);
  getElement("placed").textContent = counts.join(" · ");
}
