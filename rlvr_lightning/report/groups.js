// The logged groups of training.
const OUTCOMES = {
  "any": () => true,
  "some solved": (group) => group.episodes.some((episode) => episode.solved),
  "all solved": (group) => group.episodes.every((episode) => episode.solved),
  "none solved": (group) => !group.episodes.some((episode) => episode.solved),
  "rewards differ": (group) => !group.equal,
  "rewards equal": (group) => group.equal,
  "some cut off": (group) => group.episodes.some((episode) => episode.cut_off),
};

const fitsGroupFilter = metricFilter("", runs.flatMap((run) => run.groups.flatMap((group) => group.episodes)));

function groupLabel(group) {
  const tally = `${group.episodes.filter((episode) => episode.solved).length}/${group.episodes.length} solved`;
  return [element("b", "", group.step), element("span", "", group.id), element("small", "", tally)];
}

function groupView(group) {
  const cards = group.episodes.filter(fitsGroupFilter).map((episode) => {
    const { advantage } = episode;
    const tone = advantage > 0 ? "up" : advantage < 0 ? "down" : "";
    return episodeCard(episode, tone, `advantage ${advantage > 0 ? "+" : ""}${advantage}`);
  });
  const title = element("h3", "", `Step ${group.step} · ${group.id}`);
  const tree = group.episodes.length > 1 ? drawTree(group.episodes) : "";
  const note = element("p", "", `${cards.length} of its ${group.episodes.length} episodes fit the filter.`);
  const parts = cards.length < group.episodes.length ? [note, ...cards, tree] : [tree, ...cards];
  return [title, ...group.prompt.map(message), ...parts];
}

function filterGroups() {
  const { groups, logged } = runs[$("run").value];
  const [from, to] = [Number($("from").value), Number($("to").value || Infinity)];
  const found = groups
    .filter((group) => from <= group.step && group.step <= to && OUTCOMES[$("outcome").value](group))
    .filter((group) => group.episodes.some(fitsGroupFilter) && mentions(group, group.episodes, $("search").value));
  $("thinning").textContent =
    groups.length < logged
      ? `This page holds ${groups.length} of the ${logged} logged groups, evenly spaced. All are in episodes.jsonl.`
      : `This page holds all ${logged} logged groups.`;
  $("matches").textContent = `${found.length} found`;
  listItems($("groups"), $("group"), found, groupLabel, groupView);
}

runs.forEach((run, place) => run.logged && $("run").add(new Option(run.name, place)));
Object.keys(OUTCOMES).forEach((name) => $("outcome").add(new Option(name)));
if ($("run").length) {
  $("browser").hidden = false;
  $("browser").oninput = filterGroups;
  filterGroups();
}
