// The memory of a tiled device: a column for each tile, stacked by kind of content.

const TILES_HEIGHT = 220; // pixels
const MAX_CAPACITY_RATIO = 2.5; // a larger ratio of capacity to peak usage would flatten the chart

function drawTiles(plotter, { kinds, capacity }, totals) {
  const left = 64,
    bottom = plotter.height - AXIS_HEIGHT,
    maxBytes = Math.max(findMax(totals), 1);
  const showsCapacity = capacity && capacity < MAX_CAPACITY_RATIO * maxBytes,
    top = showsCapacity ? Math.max(maxBytes, capacity) : maxBytes;
  const y = (bytes) => bottom - ((bottom - 16) * bytes) / top,
    tileWidth = (plotter.width - left) / totals.length;
  plotter.drawHorizontalGrid(
    computeTicks(0, top, 5, true).map((bytes) => [y(bytes), formatBytes(bytes, top)]),
    left,
    plotter.width,
  );
  plotter.drawVerticalGrid(
    computeTicks(0, totals.length - 1, (plotter.width - left) / 80).map((tile) => [
      left + (tile + 0.5) * tileWidth,
      `tile ${tile}`,
    ]),
    bottom,
    bottom,
  );

  // Where several tiles share a column of pixels it shows the fullest, since that is the one that runs out.
  const columns = Math.min(totals.length, Math.floor(plotter.width - left)),
    getColumnLeft = (column) => left + Math.round(((plotter.width - left) * column) / columns);
  for (let column = 0; column < columns; column++) {
    const [first, end] = [column, column + 1].map((index) => Math.floor((index * totals.length) / columns));
    const tile = totals.indexOf(findMax(totals.slice(first, end)), first),
      width = getColumnLeft(column + 1) - getColumnLeft(column);
    let stacked = 0;
    kinds.forEach(([, bytes], rank) => {
      plotter
        .setColour(getSeriesColour(rank))
        .fillRect(getColumnLeft(column), y(stacked + bytes[tile]), width, y(0) - y(bytes[tile]));
      stacked += bytes[tile];
    });
    const describe = () => [
      `Tile ${tile} · ${formatBytes(totals[tile])}`,
      ...kinds.map(([kind, bytes]) => `${kind}: ${formatBytes(bytes[tile])}`),
    ];
    plotter.addHitTarget([getColumnLeft(column), 0, width, bottom], null, describe);
  }
  if (showsCapacity) {
    plotter.drawLine(
      [
        [left, y(capacity)],
        [plotter.width, y(capacity)],
      ],
      "--text",
      1.5,
    );
    plotter.drawText(`a tile holds ${formatBytes(capacity)}`, plotter.width, y(capacity) - 8, "right", "--text");
  }
}

function showTiles(tiles) {
  const totals = tiles.kinds[0][1].map((_, tile) => sum(tiles.kinds.map(([, bytes]) => bytes[tile])));
  const canvas = createElement("canvas", { role: "img", ariaLabel: "The bytes on each tile" }),
    maxBytes = findMax(totals);
  const legend = tiles.kinds.map(([kind, bytes], rank) =>
    createLabel(getSeriesColour(rank), `${kind} ${formatBytes(sum(bytes))}`),
  );
  const fraction = tiles.capacity
    ? `, or ${formatPercent(maxBytes / tiles.capacity)} of its ${formatBytes(tiles.capacity)}`
    : "";
  const note =
    `As the cost model counts it, when the fullest tile is at its peak. That is tile ${totals.indexOf(maxBytes)}, ` +
    `with ${formatBytes(maxBytes)}${fraction}. ` +
    `The mean of ${formatCount(totals.length, "tile")} is ${formatBytes(sum(totals) / totals.length)}.`;
  getElement("tiles").append(
    createElement(
      "section",
      {},
      createElement("h2", {}, `Memory of each tile of ${tiles.device}`),
      createElement("div", { className: "legend" }, ...legend),
      canvas,
      createElement("p", {}, note),
    ),
  );
  attachChart(
    canvas,
    [],
    () => TILES_HEIGHT,
    (plotter) => drawTiles(plotter, tiles, totals),
  );
}
