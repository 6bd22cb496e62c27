// The dashboard page: lists of loads and models beside the load that is shown, kept fresh by polling.

// An answer costs the scheduler time in proportion to the ranks, so a wide load is asked about less often.
const POLL_MS = { busy: 500, calm: 1500, perRank: 8 };

const lists = { loads: h("div", { id: "loads" }), operations: h("div", { id: "operations" }), models: h("div", { id: "models" }) };
const otherWork = h("div", { hidden: "" }, h("h2", null, "Other operations"), lists.operations);
const offline = h("p.diagnosis.failed", { hidden: "" }, "The scheduler does not answer. This is its last known state.");
const empty = h("p.diagnosis", { hidden: "" }, "No load yet. Start one with dask_weights.load() or dask-weights load.");
const detail = h("main", { id: "load", hidden: "" });
document.getElementById("weights").append(
  h("aside", null, h("h2", null, "Models in memory"), lists.models, h("h2", null, "Loads"), lists.loads, otherWork),
  h("div.stage", null, offline, empty, detail),
);
document.title = "Dask: Weights";
document.querySelector('.navbar a[href="weights"]')?.parentElement.classList.add("active");
const showLoad = loadView(detail, { report: false });

function loadItem(load, shown) {
  const when = new Date(load.started * 1000).toLocaleTimeString("en-GB");
  const current = load.load === shown.load;
  // A click on the pinned load lets the page follow the newest one again.
  const href = current && location.hash.length > 1 ? "#" : `#${encodeURIComponent(load.load)}`;
  return h(`a.item.${current ? "current" : ""}`, { href },
    h("div", null, h("b", { title: load.title }, load.title), statePill(load)),
    h("small", null, [when, load.kind, load.layout].filter(Boolean).join(" · ")),
    h("small", null, `${byteSize(load.placed_bytes)} in ${duration(load.seconds)}`),
    load.state === "loading" && bar([["loading", load.placed_bytes]], load.bytes_kept));
}

function modelItem({ title, state, layout, devices, bytes_kept, lost, fullest }) {
  return h("div.item", null,
    h("div", null, h("b", { title }, title), pill(state)),
    h("small", null, `${byteSize(bytes_kept)} · ${devices.join(", ")} · ${layout}`),
    lost.length > 0 && h("small.alarm", null, `Lost: rank ${lost.join(", ")}`),
    fullest && h("small", null, `Fullest rank: ${byteSize(fullest.bytes_kept)} of ${byteSize(fullest.capacity)}`),
    fullest && bar([["memory", fullest.bytes_kept]], fullest.capacity));
}

let latest = null;
let timer = null;
let asked = 0;

function draw() {
  if (!latest) return;
  const { loads, operations, models, shown } = latest;
  const none = h("p.note", null, "None");
  fill(lists.models, models.length ? models.map(modelItem) : none);
  fill(lists.loads, loads.length ? loads.map((load) => loadItem(load, shown)) : none.cloneNode(true));
  fill(lists.operations, operations.map((operation) => loadItem(operation, shown)));
  otherWork.hidden = !operations.length;
  [empty.hidden, detail.hidden] = [Boolean(shown), !shown];
  if (shown) showLoad(shown);
}

async function poll() {
  clearTimeout(timer);
  const mine = ++asked;
  let answer = null;
  if (!document.hidden) {
    answer = await fetch(`weights/state.json?any_kind&load=${location.hash.slice(1)}`, { signal: AbortSignal.timeout(10000) })
      .then((response) => (response.ok ? response.json() : null))
      .catch(() => null);
    if (mine !== asked) return; // a click has asked for another load since
    offline.hidden = Boolean(answer);
  }
  const busy = answer && [...answer.loads, ...answer.operations].some((load) => load.state === "loading");
  const ranks = answer?.shown?.world_size ?? 0;
  timer = setTimeout(poll, Math.max(busy ? POLL_MS.busy : POLL_MS.calm, POLL_MS.perRank * ranks));
  if (answer) {
    latest = answer;
    draw();
  }
}

// An update may replace an item between press and release, which would swallow a click.
for (const list of [lists.loads, lists.operations]) {
  list.addEventListener("pointerdown", ({ target, button }) => {
    const link = target.closest("a");
    if (link && button === 0) location.hash = link.hash;
  });
  list.addEventListener("click", (event) => event.detail && event.preventDefault());
}
addEventListener("hashchange", poll);
addEventListener("resize", draw);
document.addEventListener("visibilitychange", poll);
poll();
