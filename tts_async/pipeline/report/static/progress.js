// The progress screen: a run's stage, spend, failures and newest answers. Only `view` has this screen.

const STAGE_TITLES = {
  generate: "Generating",
  grade: "Grading",
  embed: "Embedding",
  analyze: "Analysing",
  report: "Writing the report",
  serve: "Serving",
  running: "Starting",
};

// `activity` and `notices` are the words of the `status` command, from `commands/status_notices.py`.
const formatActivity = ({ activity }) => STAGE_TITLES[activity] ?? capitalizeText(activity);
const createRunNotices = ({ notices }) => notices.map((text) => html("p", { class: "notice run-notice" }, text));

// Show the polled `status` in the navigation bar, and its notices above the summary.
function drawRunStatus(status) {
  const { activity, running, answers, notices, analysing } = status;
  const parts = [
    activity && formatActivity(status),
    running && `${formatNumber(answers.done)} of ${formatCount(answers.planned, "answer")}`,
    running && notices.length > 0 && html("strong", {}, formatCount(notices.length, "warning")),
    analysing && "Analysing…",
  ];
  setChildren(getById("live-status"), joinChildren(parts, " · "));
  setChildren(getById("run-notices"), createRunNotices(status));
}

function createProgressBar(label, value, max) {
  return html("label", { class: "meter" }, html("span", {}, label), max > 0 && html("progress", { value, max }));
}

// Return the progress bar for the budget, or null if no model has a known cost.
function createSpendBar({ spend, models }) {
  if (!Object.values(models).some((model) => model.usd !== null)) return null;
  let label = `Spent ${formatUsd(spend.usd)}`;
  if (spend.budget_usd !== null) label += ` of ${formatUsd(spend.budget_usd)}`;
  if (spend.unconfirmed_usd > 1e-9)
    label += `, plus up to ${formatUsd(spend.unconfirmed_usd)} on calls whose cost is unknown`;
  return createProgressBar(label, spend.usd + spend.unconfirmed_usd, spend.budget_usd);
}

function createModelTable(models, isRunning) {
  if (!Object.keys(models).length) return null;
  const columns = [
    ["Calls", "done", formatNumber],
    isRunning && ["In flight", "in_flight", formatNumber],
    ["Output tokens", "output_tokens", formatNumber],
    isRunning && ["Tokens per second", "tokens_per_second", (rate) => formatNumber(Math.round(rate))],
    ["Spent", "usd", formatUsd],
    isRunning && ["Time left", "seconds_left", formatDuration],
  ].filter(Boolean);
  const createRow = ([name, model]) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, name),
      columns.map(([, key, formatValue]) =>
        html("td", { class: "number" }, model[key] == null ? "–" : formatValue(model[key])),
      ),
    );
  const headers = columns.map(([title]) => html("th", { class: "number" }, title));
  return html(
    "div",
    { class: "scroll", tabindex: 0, role: "group", "aria-label": "Models", "data-key": "models" },
    html(
      "table",
      {},
      html("thead", {}, html("tr", {}, html("th", {}, "Model"), headers)),
      html("tbody", {}, Object.entries(models).map(createRow)),
    ),
  );
}

function createNewestAnswerItem(progress, answer) {
  const href = buildScreenUrl("problem", pickFields(answer, ANSWER_FIELDS));
  return html(
    "li",
    {},
    html("a", { href, "data-key": href }, formatAnswerTitle(answer)),
    html("small", {}, answer.drawn && `by ${answer.drawn}`),
    html("div", { class: "text" }, renderText(progress, answer.text)),
  );
}

function createFailureList(failures) {
  if (!failures.length) return null;
  const createItem = (failure) => {
    const href = buildScreenUrl("problem", pickFields(failure, ANSWER_FIELDS));
    const link = html("a", { href, "data-key": href }, formatAnswerTitle(failure));
    return html("li", {}, link, html("small", {}, failure.cause));
  };
  return [
    html("h2", {}, "Latest trajectories with a failed call"),
    html("ol", { class: "hits failures" }, failures.map(createItem)),
  ];
}

async function updateProgressScreen() {
  const progress = await dataSource.loadDocument("progress");
  const { state, answers } = progress;
  const isRunning = state === "running";
  let answersLabel = `${formatNumber(answers.done)} of ${formatCount(answers.planned, "answer")}`;
  if (isRunning && progress.seconds_left)
    answersLabel += `, with about ${formatDuration(progress.seconds_left)} left`;
  const [statusSection, answersSection] = getById("progress").children;
  setChildren(
    statusSection,
    html("h1", {}, formatActivity(progress)),
    createRunNotices(progress),
    createProgressBar(answersLabel, answers.done, answers.planned),
    Object.entries(progress.tasks).map(([name, { done, total }]) =>
      createProgressBar(`${name}: ${formatNumber(done)} of ${formatNumber(total)}`, done, total),
    ),
    createSpendBar(progress),
    createModelTable(progress.models, isRunning),
    createFailureList(progress.failures),
  );
  // Leave the list unchanged while it is hovered or focused, so that the user can read it and click a link.
  if (answersSection.querySelector("ol:hover, ol:focus-within")) return;
  const items = progress.newest.map((answer) => createNewestAnswerItem(progress, answer));
  setChildren(
    answersSection,
    html("h2", {}, "Newest answers"),
    items.length ? html("ol", { class: "hits" }, items) : createNote("No answers have arrived yet."),
  );
}

async function openProgressScreen() {
  setChildren(getById("progress"), html("div", {}, createNote("Loading…")), html("div"));
  await updateProgressScreen();
}
