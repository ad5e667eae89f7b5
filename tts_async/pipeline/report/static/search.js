// The search screen: text search over the replies.

const renewSearchSignal = createSignalFactory();
// The URL whose hits the screen currently shows.
let currentSearchUrl = null;
// Continues a search that reached the end of the run, to include replies that have arrived since.
let searchNewReplies = null;

function createHitItem(hit, searchText, experiments) {
  const [before, match, after] = hit.around;
  const experiment = experiments.find(({ method, variant }) => method === hit.method && variant === hit.variant);
  const title = formatAnswerTitle({ ...hit, name: experiment?.name ?? hit.method });
  const href = buildScreenUrl("problem", { ...pickFields(hit, ANSWER_FIELDS), find: searchText });
  const details = [hit.role, hit.drawn && `by ${hit.drawn}`, hit.in === "thinking" && "(thinking)"];
  return html(
    "li",
    {},
    html("a", { href }, title),
    html("small", {}, joinChildren(details, " ")),
    html(
      "p",
      {},
      before.length >= SEARCH_CONTEXT_LENGTH && "…",
      before,
      html("mark", {}, match),
      after,
      after.length >= SEARCH_CONTEXT_LENGTH && "…",
    ),
  );
}

async function openSearchScreen(params) {
  if (currentSearchUrl === buildScreenUrl("search", params)) return () => searchNewReplies?.();
  const experiments = (problemTable ?? (await loadProblemTable()))?.experiments ?? [];
  const filters = html("div");
  const hitList = html("ol", { class: "hits" });
  const status = html("p", { role: "status" });
  const footer = html("p");

  // Append the next page of hits, starting after `cursor`.
  // With `isUpdate`, the status does not change until the search ends.
  const runSearch = async (cursor = {}, isUpdate = false) => {
    let isDone = false;
    searchNewReplies = null;
    const signal = renewSearchSignal();
    const firstNewHit = hitList.children.length;
    const showStatus = (suffix) =>
      setChildren(status, `${formatCount(hitList.children.length, "matching reply")}${suffix}`);
    const showButton = (text, onclick) =>
      setChildren(footer, createButton(text, onclick, { "data-key": "more" }));
    const resumeSearch = () => runSearch(cursor);
    const stopSearch = () => {
      renewSearchSignal();
      showStatus(" so far. The search was stopped.");
      showButton("Continue", resumeSearch);
    };
    if (!isUpdate) {
      showButton("Stop", stopSearch);
      showStatus(" so far. Searching…");
    }
    try {
      for await (const batch of dataSource.searchReplies(params, cursor, signal)) {
        const items = batch.hits.map((hit) => createHitItem(hit, params.text, experiments));
        populateNode(hitList, {}, items);
        [cursor, isDone] = [batch.after, batch.done];
        if (isUpdate) continue;
        const rowCount = (cursor?.calls ?? 0) + (cursor?.answers ?? 0);
        showStatus(` so far. Searching…${rowCount ? ` ${formatNumber(rowCount)} rows read.` : ""}`);
      }
      showStatus(!isDone ? " so far." : runStatus.running ? " so far. The run is in progress." : " in total.");
      if (isDone && IS_SERVED) searchNewReplies = () => runSearch(cursor, true);
      if (firstNewHit && footer.contains(document.activeElement))
        hitList.children[firstNewHit]?.firstChild.focus();
      if (!isDone) showButton("Find more", resumeSearch);
      else setChildren(footer);
    } catch (error) {
      if (signal.aborted) return;
      setChildren(status, error.message);
      showButton("Try again", resumeSearch);
    }
  };

  // Apply `changes` and the current inputs to `params`, and restart the search.
  const updateParams = (changes) => {
    const inputs = { text: textInput.value || null, thinking: thinkingCheckbox.checked ? "yes" : null };
    params = { ...params, ...changes, ...inputs };
    replaceUrl("search", params);
    currentSearchUrl = buildScreenUrl("search", params);
    renewSearchSignal();
    searchNewReplies = null;
    setChildren(
      filters,
      params.problem != null &&
        createDropdown("Problem", [[null, "All"]], params.problem, (problem) => updateParams({ problem })),
      createExperimentFilters(experiments, params, (changes) =>
        updateParams({ ...("benchmark" in changes && { problem: null }), ...changes }),
      ),
    );
    for (const node of [hitList, status, footer]) setChildren(node);
    if (params.text) runSearch();
  };

  const textInput = html("input", {
    type: "search",
    class: "wide",
    maxlength: 1000,
    value: params.text,
    onkeydown: (event) => event.key === "Enter" && updateParams({}),
    "data-autofocus": "",
  });
  const thinkingCheckbox = html("input", {
    type: "checkbox",
    checked: Boolean(params.thinking),
    onchange: () => updateParams({}),
  });
  setChildren(
    getById("search"),
    html("h1", {}, "Search"),
    html(
      "p",
      { class: "caption" },
      "Searches the raw text, including LaTeX, of answers, critiques and all other replies. Case is ignored.",
    ),
    createSampleNotice(),
    html(
      "div",
      { class: "filters" },
      createField("Text", textInput),
      createButton("Search", () => updateParams({})),
      filters,
      html("label", { class: "checkbox" }, thinkingCheckbox, " Include thinking"),
    ),
    status,
    hitList,
    footer,
  );
  updateParams({});
}
