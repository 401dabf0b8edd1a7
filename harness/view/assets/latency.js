// Histograms of the latencies. Two runs share their bins.

const LATENCIES = { ttft: "Time to first token", tpot: "Time per output token", e2e: "End to end" };

function drawLatency() {
  const body = find("#latency .body");
  put(body, columns(Object.entries(LATENCIES).map(([key, title]) => {
    const samples = view.runs.map((run) => Float64Array.from(run.requests.filter((r) => r.timed && r[key] !== null), (r) => r[key]).sort());
    const shown = samples.some((values) => values.length);
    return [
      html("h3", {}, title),
      shown ? [histogram(title, samples, columnWidth(body, 3)), statistics(key, samples)] : empty("No completed request shows this."),
    ];
  })));
}

function histogram(title, samples, width) {
  let [low, high] = [least(samples.map(least)), most(samples.map((values) => most(values)))];
  if (high - low < 1e-3) [low, high] = [low - Math.abs(low) / 10, high + (Math.abs(high) / 10 || 1)];
  const bins = clamp(Math.round(2 * Math.sqrt(most(samples.map((values) => values.length)))), 11, 41) | 1;
  const logarithmic = low > 0 && high / low > 20;
  const [forth, back] = logarithmic ? [Math.log10, (v) => 10 ** v] : [(v) => v, (v) => v];
  const bin = scale(forth(low), forth(high), 0, bins);
  const counts = samples.map((values) => {
    const tally = Array(bins).fill(0);
    for (const value of values) tally[Math.min(bins - 1, Math.floor(bin(forth(value))))]++;
    return tally;
  });
  const x = scale(0, bins, 48, width - 14);
  const y = scale(0, most(counts.flat()) * 1.05, 122, 6);
  const marks = logarithmic ? logTicks(low, high) : ticks(low, high, width / 80);
  const barWidth = (0.85 * (x(1) - x(0))) / samples.length;
  const bars = counts[0].map((_, i) => {
    const range = `${duration(back(bin.back(i)))} to ${duration(back(bin.back(i + 1)))}`;
    const lines = view.runs.map((run) => `${paired() ? `${letter(run)}: ` : ""}${number(counts[run.side][i])} requests`);
    return svg("g", hover(() => [range, ...lines].join("\n")),
      box(x(i), y.to, x(1) - x(0), y.from - y.to, { fill: "transparent" }),
      counts.map((tally, side) => {
        const height = tally[i] && Math.max(1.5, y(0) - y(tally[i]));
        return box(x(i) + side * barWidth, y(0) - height, barWidth, height, { fill: SIDE_COLOURS[side] });
      }));
  });
  return svg("svg", { width, height: 156, role: "img", "aria-label": `Histogram: ${title}` },
    countAxis(y, x.from, x.to, "requests"), bars,
    marks.map((value) => text(x(bin(forth(value))), 136, number(value, 6), "middle")),
    text((x.from + x.to) / 2, 150, logarithmic ? "ms, log scale" : "ms", "middle"));
}

function logTicks(low, high) {
  const powers = ticks(Math.floor(Math.log10(low)), Math.log10(high), 6, 1).map((exponent) => 10 ** exponent);
  const factors = high / low < 100 ? [1, 2, 5] : high / low < 1000 ? [1, 3] : [1];
  return powers.flatMap((power) => factors.map((factor) => factor * power)).filter((value) => value >= low && value <= high);
}

function statistics(key, samples) {
  // The nearest sample, as in the summary of `harness replay`.
  const at = (values, share) => values[Math.floor((values.length - 1) * share + 0.5)];
  const cells = (values) => [sum(values) / values.length, ...[0.5, 0.9, 0.99, 1].map((share) => at(values, share))];
  return html("table", { class: "statistics", id: `statistics-${key}` },
    html("tr", {}, ["ms", "mean", "median", "p90", "p99", "max"].map((name) => html("th", {}, name))),
    samples.map((values, side) => html("tr", {}, html("th", {}, badge(view.runs[side])),
      values.length ? cells(values).map((ms) => html("td", {}, rounded(ms))) : html("td", { colspan: 5, class: "unseen" }, "no samples"))));
}
