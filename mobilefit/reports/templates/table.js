const table = document.querySelector("#models table");
const rows = [...table.tBodies[0].rows];
const headers = [...table.tHead.rows[0].cells];

function sortRows(header) {
  const direction = header.ariaSort === "ascending" ? -1 : 1;
  const getSortKey = (row) => row.cells[header.cellIndex].dataset.value;
  const compare = "text" in header.dataset ? new Intl.Collator([], { numeric: true }).compare : (a, b) => a - b;
  // Rows without a value sort last in both directions.
  const sortedRows = rows.filter(getSortKey).sort((a, b) => direction * compare(getSortKey(a), getSortKey(b)));
  table.tBodies[0].append(...sortedRows, ...rows.filter((row) => !getSortKey(row)));
  for (const other of headers) other.ariaSort = null;
  header.ariaSort = direction > 0 ? "ascending" : "descending";
}

for (const header of headers) header.querySelector("button").addEventListener("click", () => sortRows(header));

document.querySelector("#filter")?.addEventListener("input", (event) => {
  const words = event.target.value.toLowerCase().split(/\s+/);
  for (const row of rows) row.hidden = !words.every((word) => row.dataset.words.toLowerCase().includes(word));
});

let closedDetails = [];
addEventListener("beforeprint", () => {
  closedDetails = [...document.querySelectorAll("details:not([open])")];
  for (const details of closedDetails) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of closedDetails) details.open = false;
});
