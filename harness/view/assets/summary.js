// The verdict, and the table of figures.

function drawVerdict(data) {
  const section = find("#verdict");
  section.className = { PASS: "pass", FAIL: "fail" }[data.verdict] ?? "";
  const parts = view.findings[0]?.log === null && view.findings[0].rule !== "nothing-compared";
  const outcome = {
    PASS: paired() ? "No divergence" : view.findings.length ? "Only known defects" : "The invariants hold",
    FAIL: paired() && parts ? "First divergence" : view.findings.some((finding) => finding.rule.startsWith("nothing-")) ? "Nothing to judge" : "A rule is broken",
  };
  if (data.report) section.className = "fail";
  const title = data.report && data.verdict !== "FAIL" ? "The case fails" : (outcome[data.verdict] ?? "No verdict");
  const folded = (label, words, more = {}) => html("details", more, html("summary", {}, label), html("pre", {}, words));
  put(section,
    html("h2", {}, html("b", {}, title), html("small", {}, data.scope)),
    view.findings.map(findingLine),
    view.runs.map((run) => run.alerts.length > 0 && html("p", { class: "alert" }, badge(run), run.alerts.join(" "))),
    data.report && folded("The report of the case", data.report, view.findings.length ? {} : { open: "" }),
    folded(`The whole verdict, with what was not ${paired() ? "compared" : "checked"}`, data.text));
}

function findingLine(finding) {
  const open = () => {
    openFinding(finding);
    find("#request").scrollIntoView({ block: "nearest" });
  };
  return html("div", { class: "finding" },
    html("span", { class: "rule" }, finding.rule),
    finding.request !== null && html("button", { type: "button", click: open }, finding.request),
    finding.log !== null && `${finding.known ? "A known defect of" : "In"} ${finding.log}: `,
    finding.message,
    finding.others > 0 && html("small", {}, ` (and ${number(finding.others)} more)`),
    finding.request === null && finding.context.length > 0 && html("pre", {}, finding.context.join("\n")));
}

function drawSummary() {
  const body = find("#summary .body");
  const row = (label, cell) => html("tr", {}, html("th", { scope: "row" }, label), view.runs.map((run) => html("td", {}, cell(run))));
  const fact = (words) => html("span", { class: words === "not observed" ? "unseen" : "" }, words);
  const width = (body.clientWidth - 130) / view.runs.length - 8;
  put(body, html("table", { class: "facts" },
    paired() && row("Log", (run) => [badge(run), html("b", {}, run.name)]),
    view.runs[0].summary.map(([label], i) => row(label, (run) => fact(run.summary[i][1]))),
    row("Where time goes", (run) => shares(run.phaseTotals, width)),
    view.runs.some((run) => run.blindSpots.length) &&
      row("Not observed", (run) => html("ul", {}, run.blindSpots.map((words) => html("li", {}, words))))));
}

function shares(totals, width) {
  const spans = totals.map((ms, phase) => [phase, sum(totals.slice(0, phase)), sum(totals.slice(0, phase + 1))]);
  return phaseBar(spans, width, (ms) => `${number((100 * ms) / sum(totals), 1)}%`);
}

// Spans that follow each other, above a legend with each phase's amount.
function phaseBar(spans, width, amount) {
  const totals = phaseTotals([{ spans }]);
  if (!sum(totals)) return html("span", { class: "unseen" }, "nothing to show");
  const x = scale(spans[0][1], spans.at(-1)[2], 0, width);
  const bar = ([phase, start, end]) => {
    const { label, fill, hint } = view.phases[phase];
    return box(x(start), 3, x(end) - x(start), 13, { fill, ...hover(() => `${label} ${amount(end - start)}\n${hint}`) });
  };
  return [
    svg("svg", { width, height: 16, "aria-hidden": true }, spans.map(bar)),
    legend(view.phases.map((phase, i) => ({ ...phase, label: `${phase.label} ${amount(totals[i])}` })).filter((_, i) => totals[i])),
  ];
}
