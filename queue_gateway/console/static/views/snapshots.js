import { h, patch } from "../lib/dom.js";
import { count, time } from "../lib/format.js";
import { linkTo } from "../lib/routes.js";
import { badge, card } from "../parts/elements.js";
import { Grid, column } from "../parts/grid.js";
import { Panel, empty } from "../parts/states.js";

const PAGE_SNAPSHOTS = 25;
const KIND_TONES = { APPEND: "good", OVERWRITE: "warn" };

export function snapshots(page, query, signal) {
  let tags = [];
  const tagGrid = new Grid(
    [
      column("Tag", ({ tag }) => h("span.name", tag)),
      column("Snapshot", (tag) => tag.snapshot_id, "number"),
      column("Rows", (tag) => count(tag.total_rows), "number"),
      column("Committed", (tag) => time(tag.committed_at)),
      column("Expires", (tag) => (tag.expires_at ? time(tag.expires_at) : "Never")),
    ],
    () =>
      empty(
        "No tags",
        "A tag keeps a snapshot under a name. Make one with ",
        h("code", "table.create_tag(name)"),
        ".",
      ),
    10,
  );
  const holders = ({ snapshot_id: id }) => [
    tags.filter((tag) => tag.snapshot_id === id).map(({ tag }) => badge(`tag ${tag}`, "good")),
    page.consumers
      .filter((one) => one.pin === "snapshot" && one.next_snapshot === id)
      .map((one) => badge(`pin ${one.consumer_id}`, "warn")),
  ];
  const browse = ({ snapshot_id: snapshot }) =>
    h("a", { href: linkTo(page.name, "records", { from: "snapshot", snapshot }) }, snapshot);
  const snapshotGrid = new Grid(
    [
      column("Snapshot", browse),
      column("Kind", ({ kind }) => badge(kind.toLowerCase(), KIND_TONES[kind])),
      column("Committed", (one) => time(one.committed_at)),
      column("Added rows", (one) => count(one.added_rows), "number"),
      column("Total rows", (one) => count(one.total_rows), "number"),
      page.table.event_time !== null && column("Watermark", (one) => time(one.watermark)),
      column("Held by", (one) => h("span.badges", holders(one))),
    ],
    () =>
      empty("No snapshots", query.before ? "Those before this one have expired." : "Each commit makes one."),
  );
  const [note, pager] = [h("span.muted"), h("footer")];
  const panel = new Panel(
    card("Tags", null, tagGrid.root),
    card("Snapshots", note, snapshotGrid.root, pager),
  );

  page.poll(signal, panel, async () => {
    const [listing, tagged] = await Promise.all([
      page.get("snapshots", { before: query.before, max_snapshots: PAGE_SNAPSHOTS }, signal),
      page.get("tags", {}, signal),
    ]);
    const before = listing.snapshots.at(-1)?.snapshot_id;
    tags = tagged.tags;
    tagGrid.show(tags);
    snapshotGrid.show(listing.snapshots);
    const earliest = listing.earliest_snapshot_id;
    patch(note, earliest && `the oldest kept is ${earliest}`);
    patch(
      pager,
      Boolean(query.before) && h("a.button", { href: linkTo(page.name, "snapshots") }, "Newest"),
      before > earliest && h("a.button", { href: linkTo(page.name, "snapshots", { before }) }, "Older"),
    );
  });
  return panel.root;
}
