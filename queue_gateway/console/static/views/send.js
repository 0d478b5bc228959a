// Sending a test record. The text goes to the server as typed, so no digit is lost on the way.

import { now, post, tablePath } from "../lib/api.js";
import { base64OfText, isBinary } from "../lib/bytes.js";
import { h, patch } from "../lib/dom.js";
import { counted } from "../lib/format.js";
import { attempt } from "../lib/polling.js";
import { linkTo } from "../lib/routes.js";
import { card, field, numberInput } from "../parts/elements.js";
import { Grid, column } from "../parts/grid.js";
import { empty, problem } from "../parts/states.js";

export function send(page, _, signal) {
  if (!page.mayWrite)
    return empty("This token is read-only", "Sign in with a read-write token to send records.");
  const { table } = page;
  const editor = table.topic ? topicEditor() : jsonEditor(table);
  const bucket = numberInput("bucket", null, { placeholder: "any" });
  const button = h("button.primary", "Send");
  const result = h("div.status", { role: "status" });
  let unsettled = null; // a request that may have been stored, whose key a retry must use again

  async function store() {
    const [body, query] = [editor.body(unsettled?.body), { bucket: bucket.value }];
    if (unsettled?.body !== body || unsettled.bucket !== query.bucket)
      unsettled = { body, ...query, key: randomKey() };
    const ack = await post(
      tablePath(page.name, "records"),
      query,
      body,
      { "Idempotency-Key": unsettled.key },
      signal,
    );
    unsettled = null;
    patch(result, acknowledgement(page, ack));
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true"; // `disabled` would take the focus away
    patch(result);
    const fail = (error) =>
      patch(result, problem(error, error.mayPass && " Sending the same again cannot store it twice."));
    await attempt(signal, { succeed() {}, fail }, store);
    button.ariaDisabled = null;
  }

  const onkeydown = (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) event.currentTarget.requestSubmit();
  };
  const mayChooseBucket = !table.bucket_key.length && !table.primary_key.length;
  const form = h(
    "form.stack.padded",
    { onsubmit, onkeydown },
    editor.fields,
    h("div.toolbar", mayChooseBucket && field("Bucket", bucket), button, h("span.muted", "or Ctrl+Enter")),
    result,
  );
  const columns = new Grid(
    [column("Column", ({ name }) => name, "value"), column("Type", ({ type }) => type, "value.whole")],
    () => null,
  );
  page.watch(signal, () => columns.show(page.table.columns));
  return h(
    "div.pair.uneven",
    card("Send a record", h("span.muted", "Consumers will get it like any other"), form),
    card("Columns", null, columns.root),
  );
}

function jsonEditor({ columns, primary_key: key }) {
  const members = columns.map(
    ({ name, type }) => `  ${JSON.stringify(name)}: ${JSON.stringify(example(type))}`,
  );
  const text = h("textarea.code", {
    rows: Math.min(24, columns.length + 4),
    spellcheck: "false",
    required: true,
  });
  text.value = `{\n${members.join(",\n")}\n}`;
  const hint = h(
    "p.muted",
    "An object, or an array of them.",
    key.length > 0 && [" Add ", h("code", '"_kind": "-D"'), " to delete a key."],
  );
  return { fields: [field("Record as JSON", text), hint], body: () => text.value };
}

function topicEditor() {
  const key = h("input.code", { placeholder: "none", autocomplete: "off" });
  const value = h("textarea.code", { rows: 8, spellcheck: "false" });
  const body = (unsettledBody = "{}") => {
    const record = { key: key.value ? base64OfText(key.value) : null, value: base64OfText(value.value) };
    // A retry must have the very same body, and so the first attempt's time.
    const last = JSON.parse(unsettledBody);
    const isRetry = record.key === last.key && record.value === last.value;
    return isRetry ? unsettledBody : JSON.stringify({ ...record, timestamp: new Date(now()).toISOString() });
  };
  return {
    fields: [field("Key", key), field("Value", value), h("p.muted", "Both are sent as UTF-8.")],
    body,
  };
}

/** A value that the type accepts. Members of a row are left to the user. */
function example(type) {
  const time = new Date(now()).toISOString().slice(0, 19);
  const name = /^\w+/.exec(type)[0];
  if (isBinary(type)) return base64OfText("test");
  if (name === "TIMESTAMP") return type.includes("ZONE") ? `${time}Z` : time;
  const examples = {
    BOOLEAN: true,
    DECIMAL: "0",
    DATE: time.slice(0, 10),
    TIME: time.slice(11),
    ARRAY: [],
    MAP: {},
    ROW: {},
  };
  return examples[name] ?? (/INT|FLOAT|DOUBLE/.test(name) ? 0 : "test");
}

function acknowledgement(page, { rows, snapshot_id: snapshot, partitions, buckets, offsets }) {
  if (!rows) return h("div.notice.warn", "That holds no records, so nothing was stored.");
  const place = offsets && {
    from: "offset",
    partition: partitions?.[0],
    bucket: buckets[0],
    offset: offsets[0],
  };
  const href = linkTo(page.name, "records", place ?? { from: "snapshot", snapshot });
  const where = place
    ? `${rows > 1 ? "The first is in bucket" : "Bucket"} ${place.bucket}, offset ${place.offset}. `
    : "";
  return h(
    "div.notice.good",
    h("strong", `Stored ${counted(rows, "record")} in snapshot ${snapshot}`),
    h("p", where, h("a", { href }, "Show it")),
  );
}

/** `crypto.randomUUID` is missing on a page that is served without TLS. */
function randomKey() {
  return `console-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
}
