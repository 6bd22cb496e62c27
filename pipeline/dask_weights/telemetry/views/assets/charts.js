// The three canvases: the layer-by-rank map, throughput over time, and the timeline per rank.

const INK = { fine: "#2f6fde", slow: "#e5484d" };
const THEMED = { text: "soft", alarm: "red-text", grid: "track", empty: "track", faint: "red-tint", rest: "rest", mark: "ink" };
const BANDS = ["#2f6fde", "#86adef", "#2aa5b8", "#7569d6", "#4a5f8f", "#63c1ce", "#5b8fe8", "#9d94e4"];

// Sizes a canvas for the screen's density and gives its context, in CSS pixels.
function surface(canvas, height) {
  const width = canvas.parentElement.clientWidth;
  const style = getComputedStyle(canvas);
  for (const [use, name] of Object.entries(THEMED)) INK[use] = style.getPropertyValue(`--${name}`);
  const density = devicePixelRatio || 1;
  Object.assign(canvas, { width: width * density, height: height * density });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(density, density);
  pen.font = "11px Helvetica, Arial, sans-serif";
  pen.textBaseline = "middle";
  return [pen, width];
}

function write(pen, text, x, y, align, colour = INK.text) {
  Object.assign(pen, { textAlign: align, fillStyle: colour });
  pen.fillText(text, x, y);
}

function box(pen, colour, x, y, width, height, radius = 0) {
  pen.fillStyle = colour;
  if (!radius) return pen.fillRect(x, y, width, height);
  pen.beginPath();
  pen.roundRect(x, y, width, height, radius);
  pen.fill();
}

// Every how many cells a label fits.
const stride = (cell, room) => 2 ** Math.max(0, Math.ceil(Math.log2(room / cell)));

// A step of 1, 2 or 5 times a power of ten that cuts `extent` into at most `most` parts.
function roundStep(extent, most) {
  const power = 10 ** Math.floor(Math.log10(extent / most));
  return [1, 2, 5, 10].map((factor) => factor * power).find((step) => extent / step <= most);
}

function timeAxis(pen, seconds, left, width, y) {
  const step = roundStep(seconds, Math.max(2, width / 70));
  for (let tick = 0; tick * step <= seconds; tick++) {
    const x = left + (width * tick * step) / seconds;
    write(pen, `${+(tick * step).toPrecision(6)} s`, x, y, x > left + width - 16 ? "right" : "center");
  }
}

function drawMap(canvas, load) {
  const { ranks, columns } = load;
  const blamed = new Set(load.diagnosis.blamed);
  const turned = ranks.length > 32; // many ranks run along the longer side
  const [across, down] = turned ? [ranks.length, columns.length] : [columns.length, ranks.length];
  const [left, top] = [turned ? 62 : 54, turned ? 26 : 18];
  const cellHeight = Math.min(52, (down > 16 ? 320 : 208) / Math.max(down, 1));
  const [pen, width] = surface(canvas, top + cellHeight * down + 4);
  const cellWidth = (width - left) / across;
  const gap = (size) => (size > 12 ? 3 : size > 6 ? 1 : 0);
  const [w, tall] = [cellWidth - gap(cellWidth), cellHeight - gap(cellHeight)];
  const radius = Math.min(w, tall) > 9 ? 3 : 0;
  const snap = (position) => Math.round(position * devicePixelRatio) / devicePixelRatio;

  ranks.forEach((rank, r) => {
    const colour = blamed.has(rank.rank) ? INK.slow : INK.fine;
    [...rank.cells].forEach((cell, c) => {
      if (cell === " ") return;
      const [x0, y0] = [left + (turned ? r : c) * cellWidth, top + (turned ? c : r) * cellHeight];
      const [x, y] = [snap(x0), snap(y0)];
      const [dx, dy] = [snap(x0 + w) - x, snap(y0 + tall) - y];
      const done = cell === "#" ? 1 : cell / 10;
      if (done < 1) box(pen, blamed.has(rank.rank) ? INK.faint : INK.empty, x, y, dx, dy, radius);
      if (done > 0) box(pen, colour, x, y + dy * (1 - done), dx, dy * done, radius);
    });
  });

  const [rankCell, layerCell] = turned ? [cellWidth, cellHeight] : [cellHeight, cellWidth];
  const label = (text, index, onTop, colour) =>
    onTop
      ? write(pen, text, Math.min(width - 14, left + index * cellWidth + w / 2), 8, "center", colour)
      : write(pen, text, left - 7, top + index * cellHeight + tall / 2, "right", colour);
  ranks.forEach((rank, r) => {
    const colour = blamed.has(rank.rank) ? INK.alarm : INK.text;
    if (r % stride(rankCell, turned ? 32 : 10) === 0) label(turned && r ? rank.rank : `rank ${rank.rank}`, r, turned, colour);
    if (turned && blamed.has(rank.rank)) box(pen, INK.slow, left + r * cellWidth - 1, top - 8, cellWidth + 2, 5);
  });
  const room = turned ? 16 : 10 + 7 * largest(columns.slice(0, -1).map((name) => name.length));
  columns.forEach((name, c) => {
    const toEnd = (columns.length - 1 - c) * layerCell;
    if (!toEnd || (c % stride(layerCell, room) === 0 && toEnd >= room + (turned ? 0 : 8))) {
      label(turned && name !== "other" ? `layer ${name}` : name, c, !turned);
    }
  });

  canvas.onmousemove = ({ offsetX, offsetY }) => {
    const [x, y] = [Math.floor((offsetX - left) / cellWidth), Math.floor((offsetY - top) / cellHeight)];
    const [rank, c] = turned ? [ranks[x], y] : [ranks[y], x];
    const cell = rank?.cells[c] ?? " ";
    const done = cell === "#" ? "placed" : `${cell * 10}% placed`;
    canvas.title = cell === " " ? "" : `Rank ${rank.rank} on ${rank.node}\nLayer ${columns[c]}: ${done}`;
  };
}

const isBlamed = (load, node) => node.ranks.some((rank) => load.diagnosis.blamed.includes(rank));

// By rank rather than by speed, so that a node keeps its colour from one update to the next.
function bandColour(load, index) {
  const node = load.nodes[index];
  if (isBlamed(load, node)) return INK.slow;
  return index < load.node_rates.length ? BANDS[node.ranks[0] % BANDS.length] : INK.rest;
}

// Where a rank started again on another node.
function markMove(pen, x, top, height) {
  box(pen, INK.mark, Math.round(x) - 1, top, 2, height);
  pen.beginPath();
  for (const [dx, dy] of [[-5, -4], [5, -4], [0, 3]]) pen.lineTo(Math.round(x) + dx, top + dy);
  pen.fill();
}

// The total, with a band for each of the slowest nodes and those to blame at the bottom.
function drawThroughput(canvas, load, height) {
  const [pen, width] = surface(canvas, height);
  const [left, top, bottom] = [70, 10, height - 22];
  const place = (index) => load.nodes[index].ranks[0] - (isBlamed(load, load.nodes[index]) ? 1e9 : 0);
  const layers = [];
  for (const index of [...load.node_rates.keys()].sort((a, b) => place(a) - place(b))) {
    const below = layers.at(-1)?.[0];
    layers.push([load.node_rates[index].map((rate, i) => rate + (below?.[i] ?? 0)), bandColour(load, index)]);
  }
  if (load.nodes.length > layers.length) layers.push([load.total_rates, INK.rest]);

  const peak = Math.max(1024, largest(layers.flatMap(([stack]) => stack)));
  const unit = 1024 ** Math.floor(Math.log(peak) / Math.log(1024));
  const step = roundStep(peak / unit, 5) * unit;
  const ceiling = Math.ceil(peak / step) * step;
  const y = (rate) => bottom - ((bottom - top) * rate) / ceiling;
  for (let tick = 0; tick * step <= ceiling * 1.001; tick++) {
    const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"][Math.round(Math.log(unit) / Math.log(1024))];
    box(pen, INK.grid, left, Math.round(y(tick * step)), width - left, 1);
    write(pen, tick ? `${+((tick * step) / unit).toPrecision(4)} ${units}/s` : "0", left - 7, y(tick * step), "right");
  }
  for (const [stack, colour] of layers.reverse()) {
    pen.beginPath();
    pen.moveTo(left, bottom);
    pen.lineTo(left, y(stack[0]));
    stack.forEach((rate, i) => pen.lineTo(left + ((width - left) * (i + 0.5)) / stack.length, y(rate)));
    pen.lineTo(width, y(stack.at(-1)));
    pen.lineTo(width, bottom);
    pen.fillStyle = colour;
    pen.fill();
  }
  const seconds = Math.max(load.seconds, 1e-3);
  for (const at of load.ranks.flatMap((rank) => rank.moved_at)) markMove(pen, left + ((width - left) * at) / seconds, top, bottom - top);
  timeAxis(pen, seconds, left, width - left, bottom + 13);
}

// A strip a rank, from its start to its last byte: the stronger its colour, the faster it went.
function drawTimeline(canvas, load) {
  const { ranks } = load;
  const row = Math.max(2, Math.min(26, Math.floor(520 / ranks.length)));
  const [pen, width] = surface(canvas, row * ranks.length + 28);
  const [left, top, seconds] = [58, 6, Math.max(load.seconds, 1e-3)];
  const x = (at) => Math.round(left + ((width - left) * at) / seconds);
  const peak = largest(ranks.flatMap((rank) => rank.rates));
  const tall = row > 5 ? row - 3 : row;
  ranks.forEach((rank, r) => {
    const [blamed, y] = [load.diagnosis.blamed.includes(rank.rank), top + r * row];
    box(pen, INK.empty, left, y, width - left, tall);
    rank.rates.forEach((rate, i) => {
      const from = x(Math.max(rank.began ?? seconds, (i * seconds) / rank.rates.length));
      const to = x(Math.min(rank.finish, ((i + 1) * seconds) / rank.rates.length));
      pen.globalAlpha = (blamed ? 0.45 : 0.2) + (blamed ? 0.55 : 0.8) * share(rate, peak);
      if (to > from) box(pen, blamed ? INK.slow : INK.fine, from, y, to - from, tall);
      pen.globalAlpha = 1;
    });
    for (const at of rank.moved_at) markMove(pen, x(at), y, tall);
    if (r % stride(row, 14) === 0) write(pen, `rank ${rank.rank}`, left - 7, y + tall / 2, "right", blamed ? INK.alarm : INK.text);
  });
  timeAxis(pen, seconds, left, width - left, top + row * ranks.length + 12);
  canvas.onmousemove = ({ offsetY }) => {
    const rank = ranks[Math.floor((offsetY - top) / row)];
    const moves = rank?.moved_at.map((at) => `\nMoved after ${duration(at)}`).join("");
    canvas.title = rank ? `Rank ${rank.rank} on ${rank.node}${moves}\nLast byte after ${duration(rank.finish)}` : "";
  };
}
