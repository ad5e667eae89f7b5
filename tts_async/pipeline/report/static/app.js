// Routes the URL fragment to a screen, polls the server for changes to the run, and shows term definitions.

// The version of the results on the server (`latest`) and on each server-rendered screen.
const versions = { latest: document.body.dataset.version, summary: document.body.dataset.version };
// The run's status at the last poll.
let runStatus = {};
const scrollPositions = new Map();
let currentRoute = null;

// Show the message of `error` at the top of the page, or hide the message if `error` is null.
function showError(error) {
  if (error?.name === "AbortError") return;
  setChildren(getById("error"), error?.message).hidden = !error;
}

// Load the HTML of the summary or results screen from the server, unless it is up to date.
async function loadRenderedScreen(name) {
  if (!IS_SERVED || versions[name] === versions.latest) return;
  const version = versions.latest;
  const screen = getById(name);
  if (!screen.hasChildNodes()) setChildren(screen, createNote("Building the tables…"));
  const content = parseHtml((await dataSource.loadDocument(name)).html);
  const [scrollPosition, tableStates] = [scrollY, captureTableStates()];
  setChildren(screen, content);
  versions[name] = version;
  if (name !== "results") return;
  prepareResultsScreen();
  restoreTableStates(tableStates);
  scrollTo(0, scrollPosition);
}

// `open` may return a callback, which is called after the screen is displayed. `update` is called when the
// results change and, for a screen that `isLive`, after every poll of a run in progress. `params` lists the URL
// parameters that the screen understands.
const SCREENS = {
  summary: { open: () => loadRenderedScreen("summary"), update: () => loadRenderedScreen("summary") },
  results: { open: () => loadRenderedScreen("results"), update: () => loadRenderedScreen("results") },
  problems: {
    open: openProblemsScreen,
    update: updateProblemsScreen,
    params: [...EXPERIMENT_FIELDS, "other_method", "other_variant", "other_model", "outcome", "find", "sort"],
  },
  search: {
    open: openSearchScreen,
    update: () => searchNewReplies?.(),
    isLive: true,
    params: [...GROUP_FIELDS, "text", "thinking"],
  },
  problem: {
    open: (params) => problemScreen.openProblem(params),
    update: () => problemScreen.problem && problemScreen.refreshProblem(),
    isLive: true,
    params: [...ANSWER_FIELDS, "find", "show", "fork"],
  },
  ...(IS_SERVED && { progress: { open: openProgressScreen, update: updateProgressScreen, isLive: true } }),
};

// Return the name of the screen that `hash` refers to, with its `params` or the `anchor` within it.
// The anchor of a table row may be followed by a slash and a `column`.
function parseRoute(hash) {
  const [, name, query] = hash.match(/^#\/(\w+)\??(.*)/s) ?? [];
  if (name && Object.hasOwn(SCREENS, name) && getById(name))
    return { name, params: Object.fromEntries(new URLSearchParams(query)) };
  // Any other fragment is the id of an element of the summary or results screen, which may not be loaded yet.
  const [anchor, column] = hash.slice(1).split("/");
  const screenName =
    getById(anchor)?.closest(".screen")?.id ?? (IS_SERVED && /^[a-z]/.test(anchor) ? "results" : null);
  return ["summary", "results"].includes(screenName)
    ? { name: screenName, anchor, column }
    : { ...parseRoute(document.body.dataset.home), isUnknown: /\w/.test(hash) };
}

// Return a sentence on the part of `route` that the page does not understand, if there is one.
function describeUnknownParts({ name, params = {}, isUnknown }) {
  if (isUnknown) return "The link refers to something that this page does not have, so its first screen is shown.";
  const isKnown = (key) => SCREENS[name].params?.includes(key) || (name === "problems" && key.startsWith("is."));
  const unknownNames = Object.keys(params).filter((key) => !isKnown(key));
  return unknownNames.length > 0 && `Unknown parameters of the link were ignored: ${unknownNames.join(", ")}.`;
}

async function handleNavigation(event) {
  if (event) scrollPositions.set(new URL(event.oldURL).hash, scrollY);
  // After a reload, this is what `savePageState` stored.
  const savedState = event ? null : history.state;
  if (savedState) problemListState.params = savedState.problemFilters;
  const previousRoute = currentRoute;
  const route = parseRoute(location.hash);
  currentRoute = route;
  for (const screen of document.querySelectorAll(".screen")) screen.hidden = screen.id !== route.name;
  for (const link of document.querySelectorAll("nav a"))
    link.ariaCurrent = parseRoute(link.hash).name === route.name ? "page" : null;
  const screen = getById(route.name);
  screen.ariaBusy = true;
  // Clear the screen, which would otherwise show an earlier problem until this one has loaded.
  if (route.name === "problem" && previousRoute?.name !== "problem") setChildren(screen);
  try {
    showError(null);
    showLinkNotice(describeUnknownParts(route));
    const onDisplayed = await SCREENS[route.name].open(route.params);
    if (route !== currentRoute) return;
    const focusTarget = screen.querySelector("[data-autofocus]") ?? (previousRoute && screen);
    if (previousRoute?.name !== route.name) focusTarget?.focus({ preventScroll: true });
    scrollTo(0, scrollPositions.get(location.hash) ?? 0);
    if (route.name === "results" || route.anchor) scrollToAnchor(route.anchor && getById(route.anchor), route.column);
    if (route.anchor && !getById(route.anchor))
      showLinkNotice("The link refers to a table or row that these results do not have.");
    if (savedState) {
      restoreTableStates(savedState.tables);
      scrollTo(0, savedState.scrollY);
    }
    if (typeof onDisplayed === "function") onDisplayed();
    if (!getById("link-notice").hidden) scrollTo(0, 0);
  } catch (error) {
    if (route === currentRoute && route.name === "problem") screen.hidden = true;
    showError(error);
  } finally {
    if (route.name !== currentRoute.name || route === currentRoute) screen.ariaBusy = null;
    schedulePageStateSave();
  }
}

const describeProgress = ({ running, activity, answers }) => JSON.stringify([running, activity, answers]);

// Fetch the run's status, update the open screen if necessary, and schedule the next poll.
async function pollStatus() {
  const startTime = performance.now();
  try {
    if (!document.hidden) {
      const previous = runStatus;
      const status = await dataSource.loadDocument("pulse");
      runStatus = status;
      const { update, isLive } = SCREENS[currentRoute.name];
      const hasChanged = status.version !== versions.latest || status.lists !== (previous.lists ?? status.lists);
      versions.latest = status.version;
      // The spend changes between analyses, so the tables are reloaded when they are opened and when the run ends.
      const hasEnded = !status.running && "answers" in previous && describeProgress(status) !== describeProgress(previous);
      if (hasEnded || (status.running && currentRoute.name !== "results")) versions.results = null;
      getById("partial").hidden = !status.partial;
      const hasNewStatus = JSON.stringify(status) !== JSON.stringify(previous);
      if (hasNewStatus) drawRunStatus(status);
      if (hasChanged || hasEnded || (isLive && (status.running || hasNewStatus))) await update?.();
      if (status.failure) throw new Error(`Cannot compute interim results: ${status.failure}`);
      if (!getById(currentRoute.name).hidden) showError(null);
    }
  } catch (error) {
    showError(error);
  }
  // The delay is proportional to the server's response time, so that polling takes little CPU from the run.
  const delay = Math.min(30_000, Math.max(2000, 40 * (performance.now() - startTime)));
  setTimeout(pollStatus, delay);
}

// Show the definition of the term that `event` activates, in a popover next to the term.
function showDefinition(event) {
  const term = event.target.closest?.(".term");
  if (!term || (event.key && !["Enter", " "].includes(event.key))) return;
  event.preventDefault();
  const box = term.getBoundingClientRect();
  const popover = setChildren(getById("definition"), term.title);
  if (!popover.matches(":popover-open")) popover.showPopover();
  const fitsBelow = box.bottom + 6 + popover.offsetHeight < innerHeight;
  popover.style.left = `${Math.max(8, Math.min(box.left, innerWidth - popover.offsetWidth - 24))}px`;
  popover.style.top = `${fitsBelow ? box.bottom + 6 : box.top - 6 - popover.offsetHeight}px`;
}

function hideDefinition() {
  const popover = getById("definition");
  if (popover.matches(":popover-open")) popover.hidePopover();
}

addEventListener("hashchange", handleNavigation);
for (const eventName of ["click", "keydown"]) addEventListener(eventName, showDefinition);
for (const eventName of ["focusout", "scroll"]) addEventListener(eventName, hideDefinition);
if (!IS_SERVED && getById("results")) prepareResultsScreen();
handleNavigation().then(() => IS_SERVED && setTimeout(pollStatus, 500));
