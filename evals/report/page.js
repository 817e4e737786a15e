// Text from a run reaches the page only as text nodes.
const ROWS_PER_PAGE = 25;
const FIRST_CURVES = ["success", "reward", "calls", "entropy", "useful_calls_punished", "warm-up loss"];
const ROW_FIELDS = ["phase", "step", "task", "outcome", "reward", "calls", "errors", "stop", "chunk", "group", "member"];
const blobs = document.querySelectorAll('script[type="application/gzip"]');
const byId = (id) => document.getElementById(id);

function unpack(number) {
  const text = atob(blobs[number].textContent);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}
const html = (tag, kind, ...children) => fill(document.createElement(tag), kind ? { class: kind } : {}, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const fixed = (value) => (value == null ? "-" : value.toFixed(3));
const short = (value) => String(Number(value.toPrecision(3)));
const percent = (value) => `${(100 * value).toFixed(1)}%`;
const verdict = (isGood, yes, no) => html("span", isGood ? "good" : "bad", isGood ? yes : no);

function showHeader({ name, about, summary }) {
  document.title = byId("name").textContent = name;
  byId("about").textContent = about.join(" · ");
  const figures = [
    ["Base model", summary.success_base],
    ["Before RL", summary.success_before_rl],
    ...(summary.sets
      ? Object.entries(summary.sets).map(([set, own]) => [set, own.success])
      : [["Success", summary.success]]),
    ...Object.entries(summary.overall ?? {}).map(([set, share]) => [`Overall, ${set}`, share]),
  ].filter(([, share]) => share != null).map(([label, share]) => [label, percent(share)]);
  if (summary.success_interval && !summary.sets) {
    figures.push(["95% interval", summary.success_interval.map(percent).join(" to ")]);
  }
  if (summary.failures) figures.push(["Failed by the infrastructure", summary.failures]);
  byId("figures").append(...figures.map(([label, text]) => html("div", "", html("dt", "", label), html("dd", "", text))));
}

function chart(name, phases) {
  const points = Object.values(phases).flat();
  const extent = (axis) => [Math.min, Math.max].map((pick) => points.map((own) => own[axis]).reduce((a, b) => pick(a, b)));
  const [first, last] = extent(0);
  const [low, high] = name === "success" ? [0, 1] : extent(1);
  const x = (step) => 40 + (252 * (step - first)) / (last - first || 1);
  const y = (value) => 92 - (84 * (value - low)) / (high - low || 1);
  const axes = [
    ...[low, (low + high) / 2, high].flatMap((value) => [
      svg("line", { x1: 40, x2: 292, y1: y(value), y2: y(value) }),
      svg("text", { x: 35, y: y(value) + 3, "text-anchor": "end" }, short(value)),
    ]),
    svg("text", { x: 40, y: 106 }, `step ${first}`),
    svg("text", { x: 292, y: 106, "text-anchor": "end" }, String(last)),
  ];
  const lines = Object.entries(phases).map(([phase, own]) => {
    const dots = own.length > 100 ? [] : own.map(([step, value]) =>
      svg("circle", { cx: x(step), cy: y(value), r: own.length > 9 ? 1.5 : 3 },
        svg("title", {}, `${phase}, step ${step}: ${short(value)}`)));
    const line = svg("polyline", { points: own.map(([step, value]) => `${x(step)},${y(value)}`).join(" ") });
    return svg("g", { "data-phase": phase }, phase !== "test" && line, dots);
  });
  const legend = Object.keys(phases).map((phase) => fill(html("span"), { "data-phase": phase }, [phase]));
  return html("figure", "", html("figcaption", "", html("b", "", name), legend.length > 1 ? legend : []),
    svg("svg", { viewBox: "0 0 300 110", role: "img", "aria-label": `${name} by step` }, axes, lines));
}

function offer(select, values, blank) {
  select.append(new Option(blank, ""));
  for (const value of values) select.append(new Option(value, value));
}

function showCurves(curves) {
  const add = (name) => byId("curves").append(chart(name, curves[name]));
  byId("learning").hidden = !Object.keys(curves).length;
  FIRST_CURVES.filter((name) => name in curves).slice(0, 5).forEach(add);
  offer(byId("metric"), Object.keys(curves), "choose");
  byId("metric").onchange = ({ target }) => target.value && add(target.value);
}

function termTable(terms) {
  return terms.length > 0 && html("table", "terms", terms.map(([name, value, weight]) =>
    html("tr", weight ? "" : "dim", [name, fixed(value), `× ${weight}`, `= ${fixed(value * weight)}`].map((cell) =>
      html("td", "", cell)))));
}

const folded = (label, ...content) => html("details", "", html("summary", "", label), content);

function showCall({ call, output, error, trm, mark, near }) {
  const notes = [error && `${error} error`, mark, trm != null && `reward model ${fixed(trm)}`].filter(Boolean);
  return html("div", error ? "call failed" : "call", html("code", "", call), html("pre", "", output),
    html("p", "dim", notes.join(" · ")), near && html("p", "dim", "Reference: ", html("code", "", near)));
}

function showChange({ path, before, after }) {
  const what = before == null ? `new, ${after}` : after == null ? `gone, was ${before}` : `${before} → ${after}`;
  return html("code", "change", `${path || "state"}: ${what}`);
}

function showTurnEnd({ state_ok, order_ok, reference, answer }) {
  return [
    answer != null && html("p", "dim", "Graded answer: ", html("code", "", answer)),
    html("p", "dim", verdict(state_ok, "Goal reached", "Goal missed"), order_ok ? " · the order works" : "",
      reference && (reference.length ? " · the reference:" : " · the reference makes no call")),
    ...(reference ?? []).map(([call, made]) => html("code", "reference", verdict(made, "✓ ", "✗ "), call)),
  ];
}

function showStep(step, index) {
  const sign = step.advantage > 0 ? "good" : step.advantage < 0 ? "bad" : "";
  const said = html("pre", "", step.text);
  return html("div", "step",
    step.before.map(([role, text]) => (role === "user" ? html("p", "user", text) : folded(role, html("pre", "", text)))),
    html("h3", "", html("span", "", `Step ${index + 1}`), html("span", "", step.reward ? `reward ${fixed(step.reward)}` : ""),
      step.advantage != null && html("span", `advantage ${sign}`, `advantage ${fixed(step.advantage)}`)),
    step.calls.map(showCall),
    (step.changes ?? []).map(showChange),
    step.calls.length ? step.text && folded("as written", said) : said,
    !step.format_ok && html("p", "dim bad", "The message is malformed or cut off."),
    "state_ok" in step ? showTurnEnd(step) : [],
    termTable(step.terms));
}

function showEpisode(episode, isChosen) {
  return html("article", isChosen ? "chosen" : "",
    html("h2", "", episode.failure ? "Not scored" : verdict(episode.success, "Success", "Failure"),
      html("span", "", `reward ${fixed(episode.reward)}`)),
    html("p", "dim", [episode.task, episode.stop].filter(Boolean).join(" · ")),
    episode.failure && html("pre", "bad", episode.failure),
    episode.why && html("p", "why dim", episode.why),
    episode.steps.map(showStep),
    episode.terms.length > 0 && folded("terms of the whole episode", termTable(episode.terms)));
}

function showEpisodes(rows) {
  const form = byId("filters");
  let matching = rows, page = 0, chosen = null;

  async function choose(row) {
    chosen = row;
    const group = row ? (await unpack(row.chunk + 1))[row.group] : [];
    if (chosen !== row) return;
    byId("group").replaceChildren(...group.map((episode, member) => showEpisode(episode, member === row.member)));
    const card = byId("group").querySelector(".chosen");
    if (card) byId("group").scrollLeft = card.offsetLeft - byId("group").offsetLeft;
  }

  function line(row) {
    const outcome = html("span", row.outcome === "success" ? "good" : "bad", row.outcome);
    const cells = [row.task, [row.phase, row.step].join(" "), outcome, fixed(row.reward), row.calls];
    const node = fill(html("tr"), { tabindex: 0, "aria-current": row === chosen }, cells.map((own) => html("td", "", own)));
    node.onclick = () => {
      for (const other of byId("rows").children) other.setAttribute("aria-current", other === node);
      choose(row);
    };
    node.onkeydown = (event) => event.key === "Enter" && node.click();
    return node;
  }

  function turnTo(number) {
    page = number;
    const start = page * ROWS_PER_PAGE, shown = matching.slice(start, start + ROWS_PER_PAGE);
    choose(shown[0]);
    byId("rows").replaceChildren(...shown.map(line));
    byId("count").textContent = shown.length ? `${start + 1} to ${start + shown.length} of ${matching.length}` : "No episode matches";
    byId("previous").disabled = page === 0;
    byId("next").disabled = start + ROWS_PER_PAGE >= matching.length;
  }

  const valuesOf = (row, name) =>
    name === "error" ? [row.errors.length ? "any error" : "no error", ...row.errors] : [row[name]];
  const selects = [...form.querySelectorAll("select")];
  for (const select of selects) {
    const values = [...new Set(rows.flatMap((row) => valuesOf(row, select.name)))].filter((value) => value != null);
    offer(select, select.name === "phase" ? values : values.sort((a, b) => (a > b) - (a < b)), "all");
  }
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = () => {
    const fits = (row, { name, value }) => !value || valuesOf(row, name).map(String).includes(value);
    matching = rows.filter((row) => row.task.includes(form.task.value.trim()) && selects.every((own) => fits(row, own)));
    turnTo(0);
  };
  byId("previous").onclick = () => turnTo(page - 1);
  byId("next").onclick = () => turnTo(page + 1);
  turnTo(0);
}

const run = await unpack(0);
showHeader(run);
showCurves(run.curves);
showEpisodes(run.rows.map((row) => Object.fromEntries(ROW_FIELDS.map((name, index) => [name, row[index]]))));
