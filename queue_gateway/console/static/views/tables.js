// The front page: every table, with how busy it is and how far behind its consumers are.

import { get, tablePath } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { NONE, count, counted, largest, short, size, sum } from "../lib/format.js";
import { rates } from "../lib/history.js";
import { poll } from "../lib/polling.js";
import { linkTo } from "../lib/routes.js";
import { since, sparkline, stat, tableBadges, tableName } from "../parts/elements.js";
import { Grid, column } from "../parts/grid.js";
import { Panel, empty } from "../parts/states.js";

const REFRESH_MS = 4000;
const TABLES_AT_FIRST = 25; // each one in view costs two requests

export function tables(server, sidebar, signal) {
  const activity = new Map();
  const [stats, unreadable] = [h("dl.stats"), h("div.stack.status")];
  const search = h("input", {
    type: "search",
    placeholder: "Filter",
    "aria-label": "Filter tables",
    "aria-keyshortcuts": "/",
  });
  let all = [];
  const grid = new Grid(
    columns(activity),
    () => (all.length ? empty("No match", "No table has that in its name.") : noTables()),
    TABLES_AT_FIRST,
  );
  const draw = () =>
    grid.show(all.filter(({ table }) => table.toLowerCase().includes(search.value.trim().toLowerCase())));
  const panel = new Panel(stats, unreadable, h("section.card", { "aria-label": "Tables" }, grid.root));
  search.oninput = draw;

  async function refresh() {
    const listing = await get("tables", {}, signal);
    all = listing.tables;
    sidebar.list(all);
    patch(stats, totals(all));
    patch(
      unreadable,
      listing.unreadable.map(({ table, message }) =>
        h("div.notice.warn", h("strong", `${table} cannot be read`), h("p", message)),
      ),
    );
    const shown = draw();
    panel.succeed();
    for (const { table } of shown) {
      // A table that has just been dropped must not hide the others.
      activity.set(table, await activityOf(table, signal).catch(() => undefined));
      draw();
    }
  }

  poll(signal, panel, refresh, REFRESH_MS);
  return h(
    "div.stack",
    h("header.page-head", h("div", h("h1", "Tables"), h("p.location", server.warehouse)), search),
    panel.root,
  );
}

async function activityOf(name, signal) {
  const [history, { consumers }] = await Promise.all([
    get(tablePath(name, "history"), { step: 10, points: 30 }, signal),
    get(tablePath(name, "consumers"), {}, signal),
  ]);
  return {
    rates: rates(history),
    lag: consumers.length ? largest(consumers.map((one) => one.rows_behind)) : null,
  };
}

function columns(activity) {
  const active = (cell) => (row) => (activity.get(row.table) ? cell(activity.get(row.table)) : NONE);
  return [
    column("Table", ({ table }) => h("a.name", { href: linkTo(table) }, tableName(table))),
    column("Kind", tableBadges, "optional"),
    column(
      "Last 5 minutes",
      active((one) => sparkline(one.rates)),
      "optional",
    ),
    column(
      "Records/s",
      active((one) => short(one.rates.at(-1))),
      "number",
    ),
    column(
      "Largest lag",
      active((one) => count(one.lag)),
      "number",
    ),
    column("Rows", (table) => count(table.rows), "number"),
    column("Size", (table) => size(table.size_bytes), "number"),
    column("Last commit", (table) => since(table.committed_at), "number"),
  ];
}

function totals(all) {
  const total = (name) => sum(all.map((table) => table[name]));
  const databases = new Set(all.map(({ table }) => table.split(".")[0]));
  return [
    stat("Tables", count(all.length), `in ${counted(databases.size, "database")}`),
    stat("Records", count(total("committed_rows")), "ever committed"),
    stat("Rows", count(total("rows")), "in live data files"),
    stat("Size", size(total("size_bytes")), counted(total("files"), "file")),
  ];
}

function noTables() {
  return empty(
    "No tables yet",
    "Make one from a file with ",
    h("code", "qtab produce orders orders.csv"),
    ", and it will appear here.",
  );
}
