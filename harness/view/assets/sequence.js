// The chosen request: its phases, and its events as a sequence diagram. Like events of two runs share a line.

const STEP = 25;
const TIME_WIDTH = 92;

// From whom to whom each kind goes. `worker` is the event's own; a kind with one party is a note on its line.
const PARTIES = {
  arrived: ["client", "router"],
  placed: ["router", "worker"],
  source_held: ["prefill", "router"],
  destination_accepted: ["decode", "router"],
  destination_reserved: ["decode", "router"],
  transfer_started: ["prefill", "decode"],
  transfer_completed: ["decode"],
  destination_activated: ["router", "decode"],
  source_released: ["router", "prefill"],
  source_canceled: ["router", "prefill"],
  destination_canceled: ["router", "decode"],
  first_token: ["worker", "client"],
  token: ["worker", "client"],
  terminal: ["router", "client"],
  queued: ["router"],
  handoff_completed: ["router"],
  fault: ["router"],
};

// Without a coordinator, the router only hands the request over. Each side takes its further steps by itself.
const PEERS = {
  ...PARTIES,
  destination_accepted: ["decode"],
  destination_reserved: ["decode"],
  destination_activated: ["decode"],
  destination_canceled: ["decode"],
  source_released: ["prefill"],
  source_canceled: ["prefill"],
};

const BRIEFLY = {
  input_length: "# in", requested_output_length: "# out", reused_input_tokens: "# reused", missing_tokens: "# missing",
  tokens: "# tokens", status: "#", output_length: "# out", outcome: "#", fault: "#", index: "#", first_block: "from block #",
};

const findingName = () => (paired() && view.finding.log === null ? "first divergence" : view.finding.rule);

function drawRequest() {
  const section = find("#request");
  section.hidden = view.chosen === null;
  if (section.hidden) return;
  const body = find("#request .body");
  const width = columnWidth(body, view.runs.length);
  const finding = view.finding?.request === view.chosen ? view.finding : null;
  const sides = sidesOf(view.chosen);
  const stories = view.runs.map((run) => sides[run.side]?.events.map((event) => unpack(run, event)) ?? []);
  const lines = paired() ? aligned(...stories) : stories[0].map((event) => [event]);
  put(find("#request h2"), "Request ", html("code", {}, view.chosen));
  put(body,
    columns(view.runs.map((run) => requestFacts(run, sides[run.side], width))),
    columns(view.runs.map((run) => sides[run.side] && diagram(run, sides[run.side], lines, finding, Math.min(width, 900)))),
    finding && html("details", {}, html("summary", {}, "The events around it, as the command prints them"), html("pre", {}, finding.context.join("\n"))));
}

function requestFacts(run, request, width) {
  if (!request) return [html("h3", {}, badge(run), run.name), empty("This request is not in this log.")];
  const figures = [["first token", request.ttft], ["per token", request.tpot], ["end to end", request.e2e]]
    .filter(([, ms]) => ms !== null).map(([name, ms]) => `${name} ${duration(ms)}`);
  const reason = reasonOf(request, request.events.map((event) => unpack(run, event)));
  return [
    html("h3", {}, badge(run), request.status, html("small", {}, [`from ${duration(request.start)}`, ...figures].join(" · "))),
    phaseBar(request.spans, width, duration),
    reason && html("p", { class: "alert" }, reason),
  ];
}

// A golden, and many a target, gives no reason in words. The events may still show it.
function reasonOf({ status }, events) {
  const told = events.map(({ fields }) => fields.reason).find(Boolean);
  const deaths = events.filter(({ kind }) => kind === "worker_lost").map(({ fields }) => [fields.pool, "worker", fields.worker, "died"]);
  const faults = events.filter(({ kind }) => kind === "fault").map(({ fields }) => ["an injected", fields.fault, "fault struck it"]);
  const worded = (lists) => lists.map((words) => words.filter((word) => word !== undefined).join(" "));
  const seen = worded(deaths.length || told || status === "completed" ? deaths : faults).filter((words) => !told?.includes(words));
  return [...seen, told].filter(Boolean).join("; ") || (/^(rejected|failed|canceled)$/.test(status) && "This log gives no reason.");
}

// Pairs of events, by the longest common subsequence of kinds and pools. An event without a partner stands alone.
function aligned(a, b) {
  const alike = (i, j) => a[i].kind === b[j].kind && (a[i].fields.pool ?? b[j].fields.pool) === (b[j].fields.pool ?? a[i].fields.pool);
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      common[i][j] = alike(i, j) ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  const lines = [];
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    if (i < a.length && j < b.length && alike(i, j)) lines.push([a[i++], b[j++]]);
    else if (j === b.length || (i < a.length && common[i + 1][j] >= common[i][j + 1])) lines.push([a[i++], null]);
    else lines.push([null, b[j++]]);
  }
  return lines;
}

function diagram(run, request, lines, finding, width) {
  const parties = ["client", "router", ...(run.handsOff ? ["prefill", "decode"] : ["agg"])];
  const place = scale(0, parties.length - 1, TIME_WIDTH + 42, width - 44);
  const x = (party) => place(parties.includes(party) ? parties.indexOf(party) : parties.length - 1);
  const events = lines.map((pair) => pair[run.side]).filter(Boolean);
  const height = 34 + lines.length * STEP;
  const marked = (finding?.at ?? []).map((at, side) => lines.findIndex((pair) => at && pair[side]?.kind === at.kind && pair[side].t === at.t));
  // A log that lacks the event is marked on the line where the other has it.
  const markedLine = marked[run.side] >= 0 || finding?.log !== null ? marked[run.side] : most(marked, -1);

  const heads = parties.map((party) => {
    const worker = events.find(({ fields }) => fields.pool === party && "worker" in fields)?.fields.worker;
    const name = { agg: "worker", router: run.observes.includes("placed") ? "router" : "server" }[party] ?? party;
    return [
      line(x(party), 22, x(party), height, { stroke: "#c4cbd6" }),
      box(x(party) - 38, 1, 76, 21, { rx: 4, fill: "#eef1f5", stroke: "#c4cbd6" }),
      text(x(party), 16, worker === undefined ? name : `${name} ${worker}`, "middle", { class: "strong" }),
    ];
  });
  const steps = lines.map((pair, i) => {
    const [event, y] = [pair[run.side], 30 + i * STEP];
    const attributes = { class: i === markedLine ? "step diverges" : "step" };
    const back = box(0.5, y, width - 1, STEP, { class: "back", fill: "transparent", rx: 3 });
    if (!event) {
      const { kind } = pair.find(Boolean);
      const words = !run.observes.includes(kind) ? `${kind}: not observed` : i === markedLine ? `no ${kind} here` : "";
      return svg("g", attributes, back, text(x("router") + 8, y + 16, words, "start", { "font-style": "italic" }));
    }
    const timed = event.kind !== "admitted" || run.timesAdmissions;
    const when = timed ? `at ${number(event.t, 6)} ms, ${duration(event.t - request.start)} after its arrival` : "its time is not observed";
    return svg("g", { ...attributes, ...hover(() => `${describe(event)}\n${when}`) }, back,
      text(TIME_WIDTH - 6, y + 18, timed ? event.t.toFixed(3) : "?", "end"),
      message(event, run.hasCoordinator ? PARTIES : PEERS, x, y, width));
  });
  return svg("svg", { width, height, class: "sequence", role: "img", "aria-label": `Sequence: ${events.map((e) => e.kind).join(", ")}` },
    text(TIME_WIDTH - 6, 16, "time (ms)", "end"), heads, steps);
}

function message({ kind, fields }, parties, x, y, width) {
  const [from, to] = (parties[kind] ?? ["worker"]).map((party) => x(party === "worker" ? fields.pool : party));
  const details = Object.entries(fields).filter(([name]) => Object.hasOwn(BRIEFLY, name)).map(([name, value]) => BRIEFLY[name].replace("#", value));
  const trouble = /^(fault|worker_lost|preempted|unblocked|wrong_kv)$|canceled$/.test(kind) || (fields.status ?? "completed") !== "completed";
  const colour = trouble ? BAD : kind.startsWith("transfer") ? PHASE_STYLES.transfer.fill : INK;
  const label = (left, top, anchor) =>
    svg("text", { x: left, y: top, "text-anchor": anchor }, svg("tspan", { style: `fill:${colour}` }, kind), details.length > 0 && ` ${details.join(", ")}`);
  if (to === undefined) {
    const flip = from > width - 170;
    return [svg("circle", { cx: from, cy: y + 14, r: 3.5, fill: colour }), label(from + (flip ? -8 : 8), y + 18, flip ? "end" : "start")];
  }
  const tip = to > from ? -7 : 7;
  return [
    line(from, y + 18, to + tip, y + 18, { stroke: colour, "stroke-width": kind === "transfer_started" ? 3 : 1 }),
    svg("path", { d: `M${to},${y + 18}l${tip},-3.5v7z`, fill: colour }),
    kind === "transfer_started" ? label(to - 9, y + 13, "end") : label(Math.min(from, to) + 9, y + 13, "start"),
  ];
}
