// Starts the page, and draws it again whenever the address changes.
const run = await unpack(0);
const rows = run.rows.map((values) => Object.fromEntries(run.row_fields.map((name, index) => [name, values[index]])));
// An address cannot hold half of a surrogate pair.
for (const row of rows) row.task = row.task.toWellFormed();
showHeader(run);
const parts = [setUpCurves(new Map(run.curves)), setUpEpisodes(rows)];
const draw = () => parts.forEach((part) => part(address()));
addEventListener("hashchange", draw);
draw();
