// Requests in flight, KV use and workers over time. Two runs share both axes.

const PLOT = { left: 52, right: 14, top: 12, bottom: 116, height: 150 };

const timeRange = () => view.zoom ?? [0, most(view.runs.map((run) => run.end)) || 1];

// The mean in each bin of a sum of boxes. `each` is called with a function that takes start, end and height.
function binned(bins, each) {
  const x = scale(...timeRange(), 0, bins);
  const changes = new Float64Array(bins + 2);
  const step = (at, height) => {
    const whole = Math.floor(at);
    changes[whole] += height * (1 - (at - whole));
    changes[whole + 1] += height * (at - whole);
  };
  each((start, end, height) => {
    step(clamp(x(start), 0, bins), height);
    step(clamp(x(end), 0, bins), -height);
  });
  let level = 0;
  return Array.from({ length: bins }, (_, i) => Math.max(0, (level += changes[i])));
}

const binnedSteps = (bins, steps, factor) =>
  binned(bins, (add) => steps.forEach(([t, value], i) => add(t, steps[i + 1]?.[0] ?? Infinity, value * factor)));

// A layer with `fill` is stacked on those before it, and one with `stroke` is a line.
function loadLayers(run, bins) {
  const values = (wanted) => binned(bins, (add) => {
    for (const { spans } of run.requests) for (const [phase, start, end] of spans) if (phase === wanted) add(start, end, 1);
  });
  const layers = view.phases.flatMap((phase, i) => (run.phaseTotals[i] ? [{ ...phase, values: values(i) }] : []));
  return { layers: layers.reverse(), missing: "This log shows no request in flight." };
}

function memoryLayers(run, name, bins) {
  const index = run.pools.findIndex((pool) => pool.name === name);
  if (index < 0) return { layers: [], missing: "This run has no such pool." };
  const pool = run.pools[index];
  const held = (column) => binned(bins, (add) => {
    for (const { holds } of run.requests) for (const hold of holds) if (hold[0] === index) add(hold[1], hold[2], hold[column]);
  });
  const layers = [
    run.hasHolds && { label: "prompts held", fill: "#6f93c4", values: held(3) },
    run.hasHolds && name !== "prefill" && { label: "their outputs, at most", fill: "#cbd9ec", values: held(4) },
    pool.cached.length && { label: "cached blocks", stroke: "#17703f", values: binnedSteps(bins, pool.cached, 1) },
  ].filter(Boolean);
  if (layers.length && pool.ranks.length && pool.tokensPerRank) {
    const values = binnedSteps(bins, pool.ranks, pool.tokensPerRank);
    layers.push({ label: "capacity", stroke: INK, dash: "4 3", values, ceiling: true });
  }
  return { layers, missing: "KV use is not observed in this log." };
}

function workerLayers(run, bins) {
  const layers = run.pools.filter((pool) => pool.ranks.length).map((pool) => ({
    label: pool.name === "agg" ? "workers" : `${pool.name} workers`,
    stroke: pool.name === "decode" ? "#17703f" : PHASE_STYLES.prefill.fill,
    values: binnedSteps(bins, pool.ranks, 1 / pool.ranksPerWorker),
  }));
  return { layers, missing: "Workers are not observed in this log." };
}

function drawLoad() {
  const body = find("#load .body");
  const width = columnWidth(body, view.runs.length);
  const bins = Math.max(1, Math.floor((width - PLOT.left - PLOT.right) / 2));
  const pools = [...new Set(view.runs.flatMap((run) => run.pools.map((pool) => pool.name)))];
  const scales = view.runs.some((run) => run.pools.some((pool) => pool.ranks.length > 1));
  const charts = [
    { title: "Requests in flight", unit: "requests", make: (run) => loadLayers(run, bins), incidents: true },
    ...pools.map((name) => ({
      title: name === "agg" ? "KV use" : `KV use, ${name} pool`,
      note: "a shared prefix counts for each request that holds it",
      unit: "tokens",
      make: (run) => memoryLayers(run, name, bins),
    })),
    ...(scales ? [{ title: "Workers up", unit: "workers", make: (run) => workerLayers(run, bins) }] : []),
  ];
  put(body, charts.map((chart) => {
    const sides = view.runs.map(chart.make);
    const top = topOf(sides.map(({ layers }) => layers));
    return columns(view.runs.map((run) => {
      const { layers, missing } = sides[run.side];
      return [
        html("h3", {}, badge(run), chart.title, layers.length > 0 && chart.note && html("small", {}, chart.note)),
        layers.length ? timeChart(run, chart, layers, top, width) : empty(missing),
      ];
    }));
  }));
  find("#whole").hidden = !view.zoom;
  markWindow();
}

const stacked = (layers) => layers[0]?.values.map((_, i) => sum(layers.map((layer) => layer.values[i]))) ?? [];

// A capacity far above the use would flatten the chart, so it is left to the legend.
function topOf(sides) {
  const peak = (layers) => most([stacked(layers.filter((l) => l.fill)), ...layers.map((l) => l.values)].flat(), 1);
  const used = most(sides.map((layers) => peak(layers.filter((layer) => !layer.ceiling))));
  const ceiling = most(sides.map(peak));
  return 1.05 * (ceiling < 4 * used ? ceiling : used);
}

function timeChart(run, chart, layers, top, width) {
  const x = scale(...timeRange(), PLOT.left, width - PLOT.right);
  const y = scale(0, top, PLOT.bottom, PLOT.top);
  const bins = layers[0].values.length;
  const edge = scale(0, bins, x.from, x.to);
  const points = (values) => values.map((v, i) => [i, i + 1].map((at) => `${edge(at).toFixed(1)},${y(v).toFixed(1)}`)).flat();
  const areas = layers.filter((layer) => layer.fill);
  const beyond = (layer) => layer.ceiling && most(layer.values) > top;
  const shapes = [
    areas.map(({ fill }, i) => {
      const below = i ? points(stacked(areas.slice(0, i))).reverse() : [`${x.to},${y(0)}`, `${x.from},${y(0)}`];
      return svg("polygon", { fill, points: [...points(stacked(areas.slice(0, i + 1))), ...below].join(" ") });
    }),
    layers.filter((layer) => layer.stroke && !beyond(layer)).map(({ stroke, dash = "", values }) =>
      svg("polyline", { fill: "none", stroke, "stroke-width": 1.5, "stroke-dasharray": dash, points: points(values).join(" ") })),
  ];
  const marks = chart.incidents ? incidents(run, x) : [];
  const readout = (pixel) => {
    const i = Math.floor(edge.back(pixel));
    if (i < 0 || i >= bins) return "";
    const near = marks.filter((mark) => Math.abs(x(mark.t) - pixel) < 5).slice(0, 6);
    const values = layers.map((layer) => `${layer.label}: ${number(layer.values[i], layer.values[i] < 100 ? 1 : 0)}`);
    return [`at ${duration(x.back(pixel))}`, ...values, ...near.map((mark) => `▼ ${mark.words}`)].join("\n");
  };
  const plot = svg("svg", { width, height: PLOT.height, class: "plot", role: "img", "aria-label": `${chart.title} over time` },
    countAxis(y, x.from, x.to, chart.unit), timeAxis(x, PLOT.top, PLOT.bottom, "time"), shapes,
    box(0, PLOT.bottom, 0, 3, { class: "window", fill: INK }),
    [...new Map(marks.map((mark) => [`${Math.round(x(mark.t))}${mark.colour}`, mark])).values()].map(({ t, colour, depth = 0 }) => [
      line(x(t), PLOT.top, x(t), PLOT.bottom, { stroke: colour, "stroke-dasharray": "2 3" }),
      // A death has the time of the fault behind it, so its mark stands lower.
      svg("path", { d: `M${x(t) - 4},${3 + depth}h8l-4,8z`, fill: colour }),
    ]));
  makeZoomable(plot, x, run, readout);
  const entries = layers.map((l) => (beyond(l) ? { ...l, label: `capacity ${compact(most(l.values))}, above the chart` } : l));
  const kinds = new Map(marks.map(({ label, colour }) => [label, { label, stroke: colour, dash: "2 3" }]));
  return [plot, legend([...entries, ...kinds.values(), ...(chart.incidents && scrolls() ? [{ label: "shown in the timeline", stroke: INK }] : [])])];
}

function incidents(run, x) {
  const marks = run.incidents.map(([request, packed]) => {
    const event = unpack(run, packed);
    const scaling = /^(worker_(?!lost)|startup)/.test(event.kind);
    const words = describe(event) + (request === null ? "" : ` (${request})`);
    const colour = scaling ? "#566173" : event.kind === "worker_lost" ? INK : "#7a5200";
    return { t: event.t, words, label: scaling ? "scaling" : event.kind, colour, depth: event.kind === "worker_lost" ? 8 : 0 };
  });
  const at = view.finding?.at[run.side];
  if (at) marks.push({ t: at.t, words: view.finding.message, label: findingName(), colour: BAD });
  return marks.filter(({ t }) => t >= x.low && t <= x.high);
}

function makeZoomable(plot, x, run, readout) {
  const pixel = (event) => event.clientX - plot.getBoundingClientRect().left;
  const inside = (event) => clamp(pixel(event), x.from, x.to);
  const band = box(0, PLOT.top, 0, PLOT.bottom - PLOT.top, { fill: INK, opacity: 0.2 });
  let from = null;
  filled(plot, hover((event) => readout(pixel(event))), [band]);
  filled(plot, {
    pointerdown(event) {
      from = inside(event);
      plot.setPointerCapture(event.pointerId);
    },
    pointermove(event) {
      if (from !== null) filled(band, { x: Math.min(from, inside(event)), width: Math.abs(inside(event) - from) }, []);
    },
    pointerup(event) {
      if (from === null) return;
      const [left, right] = [from, inside(event)].sort((a, b) => a - b);
      from = null;
      band.setAttribute("width", 0);
      if (right - left <= 4) showMoment(run, x.back(left));
      else if (x.back(right) - x.back(left) > 1e-3) zoomTo([x.back(left), x.back(right)]);
    },
  }, []);
}

function zoomTo(range) {
  view.zoom = range;
  find("#tip").hidden = true;
  drawLoad();
}

// Underline the time that the timeline's rows cover.
function markWindow() {
  for (const mark of document.querySelectorAll(".plot .window")) {
    const x = scale(...timeRange(), PLOT.left, mark.parentNode.getAttribute("width") - PLOT.right);
    const [left, right] = timeline.range.map((t) => clamp(x(t), x.from, x.to));
    filled(mark, { x: left, width: scrolls() && right > left ? Math.max(2, right - left) : 0 }, []);
  }
}
