// The screen of tables and figures. A long table shows one benchmark at a time, except when it is printed.

const MAX_ROWS_WITHOUT_TABS = 16;

// Point each PNG download link at its image, and add benchmark tabs to the long tables.
function prepareResultsScreen() {
  for (const figure of getById("results").querySelectorAll("figure")) {
    figure.querySelector("a[download$='.png']")?.setAttribute("href", figure.querySelector("img").src);
    const bodies = [...figure.querySelectorAll("tbody")];
    const rowCount = figure.querySelectorAll("tbody tr").length;
    if (bodies.length < 2 || rowCount <= MAX_ROWS_WITHOUT_TABS || rowCount < 4 * bodies.length) continue;
    const tabs = bodies.map((body) =>
      createButton(truncateText(body.rows[0].textContent), () => selectBenchmarkTab(body)),
    );
    figure.classList.add("tabbed");
    figure
      .querySelector("figcaption")
      .after(html("div", { class: "tabs", role: "group", "aria-label": "Benchmark" }, tabs));
    selectBenchmarkTab(bodies[0]);
  }
}

// Show `selectedBody` and hide the other <tbody> elements of its table, if the table has tabs.
function selectBenchmarkTab(selectedBody) {
  const figure = selectedBody.closest(".tabbed");
  figure?.querySelectorAll("tbody").forEach((body, index) => {
    body.classList.toggle("collapsed", body !== selectedBody);
    figure.querySelector(".tabs").children[index].ariaPressed = body === selectedBody;
  });
}

// Return each figure's selected tab and scroll offsets, by its id.
function captureTableStates() {
  const figures = [...document.querySelectorAll("#results:not([hidden]) figure")];
  const captureState = (figure) => ({
    tabIndex: [...figure.querySelectorAll("tbody")].findIndex((body) => !body.matches(".collapsed")),
    ...pickFields(figure.querySelector(".scroll"), ["scrollLeft", "scrollTop"]),
  });
  return Object.fromEntries(figures.map((figure) => [figure.id, captureState(figure)]));
}

function restoreTableStates(states) {
  for (const [id, { tabIndex, ...offsets }] of Object.entries(states)) {
    const body = getById(id)?.querySelectorAll("tbody")[tabIndex];
    if (body) selectBenchmarkTab(body);
    Object.assign(getById(id)?.querySelector(".scroll") ?? {}, offsets);
  }
}

// Scroll to and focus `target`, which is a section, a table or a row. A row is also highlighted, and so is its
// cell in `column`.
function scrollToAnchor(target, column) {
  for (const node of document.querySelectorAll(".highlighted, .quoted"))
    node.classList.remove("highlighted", "quoted");
  if (!target) return;
  target.tabIndex = -1;
  const isRow = target.localName === "tr";
  if (isRow) selectBenchmarkTab(target.closest("tbody"));
  target.focus({ preventScroll: true });
  if (!isRow) return target.scrollIntoView();
  target.classList.add("highlighted");
  const cell = [...target.cells].find((candidate) => column && candidate.dataset.column === column);
  cell?.classList.add("quoted");
  (cell ?? target.cells[0]).scrollIntoView({ block: "center", inline: "nearest" });
  // The table scrolls inside a box that fits the viewport, under a sticky header.
  target.closest(".scroll").scrollIntoView({ block: "nearest" });
}
