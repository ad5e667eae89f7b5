// Keeps the scroll positions, table tabs and problem filters in the history entry, so that they survive a reload.

const SAVE_DELAY_MILLISECONDS = 150;
let saveTimer;

function savePageState() {
  clearTimeout(saveTimer);
  // A screen that is loading has not been scrolled to its position yet.
  if (document.querySelector(".screen[aria-busy]")) return;
  history.replaceState({ scrollY, tables: captureTableStates(), problemFilters: problemListState.params }, "");
}

// Browsers rate-limit changes to the history, so the state is saved only after a pause.
function schedulePageStateSave() {
  clearTimeout(saveTimer);
  saveTimer = setTimeout(savePageState, SAVE_DELAY_MILLISECONDS);
}

// Say at the top of the page that the URL could not be followed exactly. No `sentences` hide the notice.
function showLinkNotice(...sentences) {
  const text = sentences.filter(Boolean).join(" ");
  setChildren(getById("link-notice"), text).hidden = !text;
}

const extendLinkNotice = (sentence) => showLinkNotice(getById("link-notice").textContent, sentence);

history.scrollRestoration = "manual";
for (const eventName of ["scroll", "click"]) addEventListener(eventName, schedulePageStateSave, true);
addEventListener("beforeunload", savePageState);
