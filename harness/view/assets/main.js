// Starting the page, and what the controls do.

function pick(id) {
  const finding = view.finding?.request === id ? null : view.findings.find((f) => f.request === id);
  view.chosen = id;
  if (finding) {
    view.finding = finding;
    drawLoad();
  }
  reveal(id);
  drawTimeline();
  // The panel may stand above the timeline, which must not move under the pointer when the panel's height changes.
  const top = () => find("#timeline").getBoundingClientRect().top;
  const before = top();
  drawRequest();
  if (before < innerHeight && scrollY > 0) scrollBy(0, top() - before);
}

function showAllRows() {
  find("#query").value = "";
  arrangeRows();
}

function openFinding(finding) {
  view.finding = finding;
  showAllRows();
  drawLoad();
  pick(finding.request);
}

function showMoment(run, t) {
  find("#order").value = "arrival";
  showAllRows();
  const nearest = run.requests.findLast((request) => request.start <= t) ?? run.requests[0];
  if (nearest) pick(nearest.id);
  find("#timeline").scrollIntoView({ block: "nearest" });
}

function search() {
  arrangeRows();
  const query = find("#query").value.trim();
  const best = !query ? view.chosen : timeline.ids.includes(query) ? query : (timeline.ids[0] ?? null);
  if (best === null) drawTimeline();
  else pick(best);
  find("#timeline, #request:not([hidden])").scrollIntoView();
}

function drawAll() {
  for (const draw of [drawSummary, drawLatency, drawLoad, drawTimeline, drawRequest]) draw();
}

function listen() {
  const on = (selector, handlers) => filled(find(selector), handlers, []);
  on("#query", { input: search });
  on("#search", {
    submit(event) {
      event.preventDefault();
      find("#rows").focus();
    },
  });
  on("#order", {
    change() {
      find("#align").checked = find("#order").value !== "arrival";
      arrangeRows();
      if (timeline.ids.length) pick(timeline.ids[0]);
    },
  });
  on("#align", { change: drawTimeline });
  on("#rows", { scroll: drawTimeline, keydown: moveChoice });
  on("#whole", { click: () => zoomTo(null) });
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && view.zoom) zoomTo(null);
    if (event.key === "/" && event.target !== find("#query")) {
      event.preventDefault();
      find("#query").select();
    }
  });
  addEventListener("scroll", () => (find("#tip").hidden = true), true);
  addEventListener("resize", drawAll);
}

async function start() {
  const data = await readData();
  adopt(data);
  document.title = `${view.runs.map((run) => run.name).join(" and ")} · harness view`;
  document.body.append(hatches());
  put(find("#names"), view.runs.map((run) => html("span", { title: run.name }, badge(run), run.name)));
  put(find("#timeline .legend"), phasesInUse().map(legendEntry));
  if (!paired()) find("#order [value=gap]").remove();
  for (const section of document.querySelectorAll("section")) section.hidden = false;
  view.finding = view.findings[0] ?? null;
  if (view.finding && view.finding.request !== null) find("#verdict").after(find("#request"), find("#timeline"));
  drawVerdict(data);
  arrangeRows();
  view.chosen = view.finding?.request ?? timeline.ids[0] ?? null;
  reveal(view.chosen);
  drawAll();
  listen();
  find("#loading").remove();
}

start().catch((error) => {
  find("#loading").textContent = `This page could not be drawn: ${error}`;
  throw error;
});
