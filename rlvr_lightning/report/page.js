"use strict";
// Text from a run reaches the page only as text nodes, and Plotly only through `plain`.
const $ = (id) => document.getElementById(id);
const { runs, bars } = JSON.parse($("data").textContent);
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

// Charts

function plot(node, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: "#eef0f4", zeroline: false, automargin: true };
  const base = {
    margin: { l: 40, r: 8, t: 8, b: 22 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#5c6778" },
    hoverlabel: { namelength: -1 },
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
  return Plotly.newPlot(node, traces, { ...base, ...layout }, { displayModeBar: false, responsive: true });
}

function drawCurve(node) {
  let isShare = false;
  const traces = runs.flatMap(({ name, colour, curves }) => {
    if (!Object.hasOwn(curves, node.dataset.name)) return [];
    const points = curves[node.dataset.name];
    const [x, y, low, high] = [0, 1, 2, 3].map((place) => points.map((point) => point[place]));
    const mode = x.length < 25 ? "lines+markers" : "lines";
    const curve = { x, y, mode, name: plain(name), line: { color: colour, width: 1.8 } };
    if (low[0] == null) return [curve];
    isShare = true;
    const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    return [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: colour + "22" }, curve];
  });
  const yaxis = isShare ? { tickformat: ".1~%" } : { exponentformat: "e" };
  return plot(node, traces, { showlegend: false, hovermode: "x", yaxis });
}

function drawBars(node) {
  const traces = runs.flatMap((run) =>
    run.bars.map(([title, values]) => ({
      type: "bar",
      name: plain(runs.length > 1 ? `${run.name}, ${title}` : title),
      x: bars.map(plain),
      y: values.map(([value]) => value),
      marker: { color: run.colour + ({ before: "40", last: "99" }[title.split(" ")[0]] ?? "") },
      error_y: {
        array: values.map(([value, , high]) => high - value),
        arrayminus: values.map(([value, low]) => value - low),
        color: "#1b2330",
        thickness: 1,
        width: 3,
      },
    })),
  );
  return plot(node, traces, {
    showlegend: true,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    xaxis: { type: "category" },
    yaxis: { tickformat: ".1~%", rangemode: "nonnegative" },
  });
}

// A chart is drawn when it comes into view, so that the page opens at once however many it has.
const watcher = new IntersectionObserver(async (entries) => {
  const nodes = entries.filter((entry) => entry.isIntersecting).map((entry) => entry.target);
  nodes.forEach((node) => watcher.unobserve(node));
  await Promise.all(nodes.map((node) => (node.id === "bars" ? drawBars : drawCurve)(node)));
  document.body.dataset.ready ??= performance.now();
});
document.querySelectorAll(".curve, #bars").forEach((node) => watcher.observe(node));

// Groups

const PAGE = 200;
const OUTCOMES = {
  "any": () => true,
  "some solved": (group) => group.episodes.some((episode) => episode.solved),
  "all solved": (group) => group.episodes.every((episode) => episode.solved),
  "none solved": (group) => !group.episodes.some((episode) => episode.solved),
  "rewards differ": (group) => !group.equal,
  "rewards equal": (group) => group.equal,
  "some cut off": (group) => group.episodes.some((episode) => episode.cut_off),
};

function message([role, text]) {
  const node = element("pre", "", text);
  node.dataset.role = role;
  return role === "system" ? element("details", "", element("summary", "", "System prompt"), node) : node;
}

function showGroup(group, button) {
  $("groups").querySelector(".chosen")?.classList.remove("chosen");
  button.classList.add("chosen");
  const episodes = group.episodes.map(({ reward, advantage, tokens, solved, cut_off, messages }) => {
    const facts = [`reward ${reward}`, `advantage ${advantage > 0 ? "+" : ""}${advantage}`, `${tokens} tokens`];
    const title = element("small", "", [...facts, solved && "solved", cut_off && "cut off"].filter(Boolean).join(" · "));
    const tone = advantage > 0 ? "up" : advantage < 0 ? "down" : "";
    return element("div", `episode ${tone}`, title, ...messages.map(message));
  });
  const title = element("h3", "", `Step ${group.step} · ${group.id}`);
  $("group").replaceChildren(title, ...group.prompt.map(message), ...episodes);
  $("group").scrollTop = 0;
}

function listGroups(groups) {
  for (const group of groups.slice(0, PAGE)) {
    const tally = `${group.episodes.filter((episode) => episode.solved).length}/${group.episodes.length} solved`;
    const parts = [element("b", "", group.step), element("span", "", group.id), element("small", "", tally)];
    const button = $("groups").appendChild(element("button", "", ...parts));
    button.onclick = () => showGroup(group, button);
  }
  if (groups.length > PAGE) {
    const more = $("groups").appendChild(element("button", "", `${groups.length - PAGE} more…`));
    more.onclick = () => (more.remove(), listGroups(groups.slice(PAGE)));
  }
}

function filterGroups() {
  const { groups, logged } = runs[$("run").value];
  const [from, to] = [Number($("from").value), Number($("to").value || Infinity)];
  const search = $("search").value.toLowerCase();
  const has = (text) => text.toLowerCase().includes(search);
  const texts = (group) => [...group.prompt, ...group.episodes.flatMap((episode) => episode.messages)];
  const found = groups
    .filter((group) => from <= group.step && group.step <= to && OUTCOMES[$("outcome").value](group))
    .filter((group) => has(group.id) || texts(group).some(([, text]) => has(text)));
  $("thinning").textContent =
    groups.length < logged
      ? `This page holds ${groups.length} of the ${logged} logged groups, evenly spaced. All are in episodes.jsonl.`
      : `This page holds all ${logged} logged groups.`;
  $("matches").textContent = `${found.length} found`;
  $("groups").replaceChildren();
  $("group").replaceChildren();
  listGroups(found);
  $("groups").firstChild?.click();
}

runs.forEach((run, place) => run.logged && $("run").add(new Option(run.name, place)));
Object.keys(OUTCOMES).forEach((name) => $("outcome").add(new Option(name)));
if ($("run").length) {
  $("browser").hidden = false;
  document.forms[0].oninput = filterGroups;
  filterGroups();
}
