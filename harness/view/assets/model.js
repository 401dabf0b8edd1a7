// The data that page.py and rows.py pack, as objects, and what the reader has chosen.

// Hatching means that the log cannot say which phase it was.
const PHASE_STYLES = {
  queue: { fill: "#e9b031", hint: "Waiting for the router, for a scheduler to admit it, or for a message" },
  prefill: { fill: "#0f68b0", hint: "From admission to the first token, or to the source's hold" },
  "wait for memory": { fill: "#d1451b", hint: "Waiting for the decode worker to reserve KV memory, which it does between passes; or preempted" },
  transfer: { fill: "#a05cc4", hint: "The KV is on its way to the decode worker" },
  decode: { fill: "#62c2a2", hint: "Generating, with any recomputation after a preemption" },
  "transfer or queue": { fill: "url(#hatch-transfer)", hint: "The log does not show when the transfer starts and ends" },
  "not observed": { fill: "url(#hatch)", hint: "The log does not show which phase this is" },
};

const view = { runs: [], phases: [], findings: [], ids: [], chosen: null, finding: null, zoom: null };

async function readData() {
  const holder = find("#data");
  if (holder.dataset.encoding === "json") return JSON.parse(holder.textContent);
  const packed = atob(holder.textContent);
  const bytes = new Uint8Array(packed.length);
  for (let i = 0; i < packed.length; i++) bytes[i] = packed.charCodeAt(i);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function adopt(data) {
  view.phases = data.phases.map((label) => ({ label, ...PHASE_STYLES[label] }));
  view.findings = data.findings;
  view.runs = data.runs.map((run, side) => {
    const requests = run.requests.map(([id, status, [ttft, tpot, e2e], spans, holds, events, timed]) => {
      const start = spans[0]?.[1] ?? events[0]?.[0] ?? 0;
      return { id, status, ttft, tpot, e2e, spans, holds, events, timed, start, end: spans.at(-1)?.[2] ?? start };
    });
    const byId = new Map(requests.map((request) => [request.id, request]));
    return { ...run, side, requests, byId, phaseTotals: phaseTotals(requests) };
  });
  view.ids = [...new Set(view.runs.flatMap((run) => [...run.byId.keys()]))];
}

function phaseTotals(requests) {
  const totals = view.phases.map(() => 0);
  for (const { spans } of requests) for (const [phase, start, end] of spans) totals[phase] += end - start;
  return totals;
}

function unpack(run, [t, shape, ...values]) {
  const [kind, ...names] = run.shapes[shape];
  return { t, kind, fields: Object.fromEntries(names.map((name, i) => [name, values[i]])) };
}

const describe = ({ kind, fields }) => [kind, ...Object.entries(fields).map(([name, value]) => `${name}=${value}`)].join(" ");
const paired = () => view.runs.length > 1;
const letter = (run) => "AB"[run.side];
const badge = (run) => paired() && html("span", { class: "badge", style: `background:${SIDE_COLOURS[run.side]}` }, letter(run));
const phasesInUse = () => view.phases.filter((_, phase) => view.runs.some((run) => run.phaseTotals[phase]));
const sidesOf = (id) => view.runs.map((run) => run.byId.get(id));

function hatches() {
  const pattern = (id, ground, stripe) =>
    svg("pattern", { id, width: 5, height: 5, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" },
      box(0, 0, 5, 5, { fill: ground }), box(0, 0, 2, 5, { fill: stripe }));
  return svg("svg", { width: 0, height: 0, "aria-hidden": true },
    pattern("hatch", "#e6e9ee", "#98a2b1"), pattern("hatch-transfer", "#ecd9f6", "#a05cc4"));
}
