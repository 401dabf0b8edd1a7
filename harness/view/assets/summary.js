// The verdict, and the table of figures.

function drawVerdict(data) {
  const section = find("#verdict");
  section.className = { PASS: "pass", FAIL: "fail" }[data.verdict] ?? "";
  const parts = view.findings[0]?.log === null && view.findings[0].rule !== "nothing-compared";
  const outcome = {
    PASS: paired() ? "No divergence" : "The invariants hold",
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
    finding.log !== null && `In ${finding.log}: `,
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
    row("Where time goes", (run) => shares(run.phaseTotals, width, (ms, all) => `${number((100 * ms) / all, 1)}%`)),
    view.runs.some((run) => run.blindSpots.length) &&
      row("Not observed", (run) => html("ul", {}, run.blindSpots.map((words) => html("li", {}, words))))));
}

// A bar of each phase's share, above a legend with the amounts.
function shares(totals, width, amount) {
  const all = sum(totals);
  if (!all) return html("span", { class: "unseen" }, "nothing to show");
  const x = scale(0, all, 0, width);
  const parts = view.phases
    .map((phase, i) => ({ ...phase, label: `${phase.label} ${amount(totals[i], all)}`, from: sum(totals.slice(0, i)), ms: totals[i] }))
    .filter((part) => part.ms);
  return [
    svg("svg", { width, height: 16, "aria-hidden": true },
      parts.map((part) => box(x(part.from), 3, x(part.ms), 13, { fill: part.fill, ...hover(() => `${part.label}\n${part.hint}`) }))),
    legend(parts),
  ];
}
