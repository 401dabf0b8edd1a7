// One row for each request. Only the rows in sight are drawn, and the time axis fits them.

const ROW = 19;
const ROWS_IN_SIGHT = 20;
const ID_WIDTH = 150;
const STATUS_WIDTH = 74;

const timeline = { ids: [], range: [0, 0] };

const ORDERS = {
  arrival: (sides) => sides.find(Boolean).start,
  ttft: (sides) => -most(sides.map((request) => request?.ttft ?? -1)),
  e2e: (sides) => -most(sides.map((request) => request?.e2e ?? -1)),
  trouble: (sides) => Number(sides.every((request) => request?.status === "completed")),
  gap: ([a, b]) => (a && b ? -Math.abs((a.e2e ?? a.end - a.start) - (b.e2e ?? b.end - b.start)) : -Number.MAX_VALUE),
};

function arrangeRows() {
  const query = find("#query").value.trim().toLowerCase();
  const key = ORDERS[find("#order").value];
  const matching = view.ids.filter((id) => id.toLowerCase().includes(query));
  timeline.ids = matching.map((id) => [key(sidesOf(id)), id]).sort((a, b) => a[0] - b[0]).map(([, id]) => id);
  find("#matches").value = query ? `${number(matching.length)} of ${number(view.ids.length)}` : "";
  const height = (rows) => `${rows ? rows * ROW + headHeight() + 34 : 72}px`;
  find("#rows").style.height = height(Math.min(matching.length, ROWS_IN_SIGHT));
  find("#extent").style.height = height(matching.length);
  find("#rows").scrollTop = 0;
}

const scrolls = () => view.ids.length > ROWS_IN_SIGHT;
const headHeight = () => (paired() ? 20 : 2);
const firstRow = () => Math.round(find("#rows").scrollTop / ROW);

function drawTimeline() {
  const ids = timeline.ids.slice(firstRow(), firstRow() + ROWS_IN_SIGHT);
  const requests = ids.flatMap(sidesOf).filter(Boolean);
  timeline.range = ids.length ? [least(requests.map((r) => r.start)), most(requests.map((r) => r.end))] : [0, 0];
  markWindow();
  if (!ids.length) return put(find("#window"), empty(view.ids.length ? "No request id contains that." : "No request arrived."));

  const aligned = find("#align").checked;
  const [low, high] = aligned ? [0, most(requests.map((r) => r.end - r.start))] : timeline.range;
  const width = find("#rows").clientWidth;
  const column = (width - ID_WIDTH) / view.runs.length;
  const xs = view.runs.map(({ side }) =>
    scale(low, high > low ? high : low + 1, ID_WIDTH + side * column, ID_WIDTH + (side + 1) * column - STATUS_WIDTH));
  const [top, bottom] = [headHeight(), headHeight() + ids.length * ROW];
  const rows = ids.map((id, i) => {
    const y = top + i * ROW;
    const flagged = view.findings.some((finding) => finding.request === id);
    const attributes = { class: id === view.chosen ? "row chosen" : "row", click: () => pick(id), ...hover(() => rowWords(id)) };
    return svg("g", attributes,
      box(0, y, width, ROW, { class: "back" }),
      text(4, y + 13, id.length > 21 ? `${id.slice(0, 10)}…${id.slice(-10)}` : id, "start", { class: flagged ? "id bad" : "id" }),
      view.runs.map((run) => requestBar(run, id, xs[run.side], y, aligned)));
  });
  put(find("#window"), svg("svg", { width, height: bottom + 34 },
    xs.map((x) => timeAxis(x, top, bottom, aligned ? "time since arrival" : "time")),
    paired() && view.runs.map((run) =>
      text(xs[run.side].from, 13, `${letter(run)}  ${shorten(run.name, column / 8)}`, "start", { style: `fill:${SIDE_COLOURS[run.side]};font-weight:700` })),
    rows));
}

function requestBar(run, id, x, y, aligned) {
  const request = run.byId.get(id);
  if (!request) return text(x.from + 4, y + 13, "not in this log", "start", { "font-style": "italic" });
  const at = (t) => x(aligned ? t - request.start : t);
  const mark = view.finding?.request === id && view.finding.at[run.side];
  return [
    request.spans.map(([phase, start, end]) => box(at(start), y + 3, Math.max(at(end) - at(start), 0.5), ROW - 6, { fill: view.phases[phase].fill })),
    !request.spans.length && box(at(request.start), y + 3, 1.5, ROW - 6, { fill: INK }),
    request.status !== "completed" && text(at(request.end) + 5, y + 13, request.status, "start", { class: "bad" }),
    mark && mark.t >= request.start && at(mark.t) <= x.to + 1 && svg("path", { d: `M${at(mark.t) - 4},${y}h8l-3,6v${ROW - 6}h-2v-${ROW - 6}z`, fill: BAD }),
  ];
}

function rowWords(id) {
  const sides = view.runs.map((run) => {
    const request = run.byId.get(id);
    const name = paired() ? `${letter(run)}: ` : "";
    if (!request) return `${name}not in this log`;
    const phases = phaseTotals([request]).flatMap((ms, i) => (ms ? [`  ${view.phases[i].label} ${duration(ms)}`] : []));
    return [`${name}${request.status} after ${duration(request.end - request.start)}`, ...phases].join("\n");
  });
  return [id, ...sides].join("\n");
}

function reveal(id) {
  const index = timeline.ids.indexOf(id);
  if (index < 0 || (index >= firstRow() && index < firstRow() + ROWS_IN_SIGHT)) return;
  const next = index === firstRow() + ROWS_IN_SIGHT ? firstRow() + 1 : index === firstRow() - 1 ? index : index - 5;
  find("#rows").scrollTop = next * ROW;
}

function moveChoice(event) {
  const jumps = { ArrowDown: 1, ArrowUp: -1, PageDown: ROWS_IN_SIGHT, PageUp: -ROWS_IN_SIGHT, End: Infinity, Home: -Infinity };
  if (!(event.key in jumps) || !timeline.ids.length) return;
  event.preventDefault();
  pick(timeline.ids[clamp(timeline.ids.indexOf(view.chosen) + jumps[event.key], 0, timeline.ids.length - 1)]);
}
