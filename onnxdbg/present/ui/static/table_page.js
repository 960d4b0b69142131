// The page of a table. It holds the whole page of each row's report, and shows one at a time in a frame.

const pages = JSON.parse(document.getElementById("pages").textContent);
const rows = [...document.querySelectorAll("tbody tr")];
const place = document.getElementById("report");

function show(at) {
  for (const [other, row] of rows.entries()) row.setAttribute("aria-current", other === at);
  // A new frame each time, since a new address would add to the browser's history.
  const frame = document.createElement("iframe");
  frame.title = `The report of ${rows[at].cells[0].textContent}`;
  frame.src = URL.createObjectURL(new Blob([pages[at]], { type: "text/html" }));
  if (place.firstChild) URL.revokeObjectURL(place.firstChild.src);
  place.replaceChildren(frame);
  place.scrollIntoView({ block: "nearest" });
}

for (const [at, row] of rows.entries()) {
  if (pages[at] === null) continue;
  row.tabIndex = 0;
  row.addEventListener("click", () => show(at));
  row.addEventListener("keydown", ({ key }) => key === "Enter" && show(at));
}
