"""`qtab produce` with change events: from files as people save them, pipes, topics and Kafka."""

import gzip
import json
import signal
from datetime import UTC, datetime

import pytest

from producers.cdc._events import buffer
from queue_tables import Catalog
from tests.producers.cdc.events.messages import debezium, enveloped, lines, maxwell, stored
from tests.queue_cli.running import feed, finish, wait_until
from tests.support.gateway import Gateway

FLAGS = ("--format", "debezium-json", "--primary-key", "id")
EVENTS = [
    enveloped(debezium(None, {"id": 1, "name": "Zoë [x]"})),
    enveloped(debezium(None, {"id": 2, "name": "a\t}\n"})),
    enveloped(debezium({"id": 2, "name": ""}, {"id": 3, "name": "Renée"})),
]
ROWS = [{"id": 1, "name": "Zoë [x]"}, {"id": 3, "name": "Renée"}]
CLEAN = lines(EVENTS)
VARIANTS = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with CRLF": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "blank lines and no last line end": ("\n" + CLEAN.replace("\n", " \n\n")).rstrip().encode(),
    "tombstones": CLEAN.replace("\n", "\nnull\n").encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "indented": "\n".join(json.dumps(event, indent=2) for event in EVENTS).encode(),
    "one array": json.dumps(EVENTS).encode(),
    "with message keys": "".join(f'{{"id":0}}\t{line}\n' for line in CLEAN.splitlines()).encode(),
}


def inserts(*keys):
    return [debezium(None, {"id": key}) for key in keys]


def send(topic, *keys):
    topic.write({"key": b'{"id":%d}' % key, "value": json.dumps(*inserts(key)).encode()} for key in keys)


def keys_in(catalog):
    return [row["id"] for row in stored(catalog)] if "default.items" in catalog.tables() else []


@pytest.fixture
def file(tmp_path):
    return tmp_path / "events.json"


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_a_file_gives_the_same_table_however_it_was_saved(qtab, catalog, file, content):
    file.write_bytes(content)

    (result,) = qtab("produce", "items", file, *FLAGS, "--buckets", 2)

    assert stored(catalog) == ROWS
    assert (result["rows"], result["created"], catalog.table("items").buckets) == (4, True, 2)


def test_a_load_goes_on_after_a_bad_line_is_corrected_and_after_the_file_grows(
    qtab, catalog, file, monkeypatch
):
    monkeypatch.setattr(buffer, "MAX_PENDING_ROWS", 2)
    file.write_text(lines(inserts(1, 2, 3)) + "oops\n")
    message = qtab.error("produce", "items", file, *FLAGS)
    assert f"line 4 of {file}" in message
    assert "Stored before that: 2 changes" in message

    applied = []
    for keys in ([1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3, 4, 5], [6]):
        file.write_text(lines(inserts(*keys)))
        applied.append(qtab("produce", "items", file, *FLAGS)[0]["rows"])

    assert applied == [2, 0, 1, 1]
    assert keys_in(catalog) == [1, 2, 3, 4, 5, 6]
    assert qtab("produce", "items", file, *FLAGS, "--again")[0]["rows"] == 1


def test_a_pipe_is_applied_as_it_arrives_and_a_replay_under_its_id_repeats_nothing(qtab, catalog):
    command = ("produce", "items", *FLAGS, "--producer-id", "pipe")
    process = qtab.start(*command)
    feed(process, lines(inserts(1)))
    wait_until(lambda: keys_in(catalog) == [1])
    process.kill()
    process.wait()

    assert qtab(*command, input=lines(inserts(1, 2)))[0]["rows"] == 1
    assert "does not start with the 2 events" in qtab.error(*command, input=lines(inserts(3, 4, 5)))


def test_a_topic_is_applied_once_and_followed(qtab, catalog):
    topic = catalog.create_topic("events", 3)
    command = ("produce", "items", "topic://events", "--format", "debezium-json")
    send(topic, 1, 2, 3, 4)
    assert qtab(*command)[0]["rows"] == 4
    topic.reset_consumer("changes-default.items", "earliest")  # as if it had died between its two commits

    process = qtab.start(*command, "--follow")
    topic.write({"key": b'{"id":2}', "value": None})
    wait_until(lambda: keys_in(catalog) == [1, 3, 4])
    process.send_signal(signal.SIGTERM)

    status, output, _ = finish(process)
    assert (status, json.loads(output)["rows"]) == (0, 1)
    assert sum(topic.lag()["offset"].to_pylist()) == 5


def test_a_table_whose_rows_are_events_serves_as_the_topic(qtab, catalog):
    events = [maxwell(None, {"id": 1, "n": 1}), maxwell({"id": 1, "n": 1}, {"id": 2, "n": 1})]
    qtab("produce", "events", input=lines(events))

    qtab("produce", "items", "topic://events", "--format", "maxwell-json", "--primary-key", "id")

    assert stored(catalog) == [{"id": 2, "n": 1}]


def test_a_kafka_topic_is_applied_once_and_followed_past_a_bad_event(qtab, catalog, tmp_path):
    broker = Catalog(tmp_path / "broker")
    topic = broker.create_topic("events", 3)
    send(topic, 1, 2, 3, 4)
    with Gateway(broker.location, "--kafka-port", "0") as gateway:
        url = f"kafka://{gateway.kafka_address}/events"
        command = ("produce", "items", url, "--format", "debezium-json")
        assert [qtab(*command)[0]["rows"] for _ in range(2)] == [4, 0]
        assert "no topic 'events2'" in qtab.error("produce", "items", f"{url}2", *FLAGS)

        process = qtab.start(*command, "--follow", "--dead-letter", "bad")
        topic.write([{"key": b'{"id":2}', "value": b"\xff"}, {"key": b'{"id":2}', "value": None}])
        wait_until(lambda: keys_in(catalog) == [1, 3, 4])
        process.kill()
        process.wait()
        send(topic, 5)

        assert qtab(*command)[0]["rows"] == 1
    assert catalog.table("bad").read()["_text"].to_pylist() == ["\\xff"]


def test_a_kafka_topic_that_was_created_anew_or_has_lost_events_is_refused(qtab, catalog, tmp_path):
    broker = Catalog(tmp_path / "broker")
    for name in ("shorter", "longer", "trimmed"):
        send(broker.create_topic(name), 1, 2, 3)
    with Gateway(broker.location, "--kafka-port", "0") as gateway:
        for name in broker.tables():
            qtab("produce", "items", f"kafka://{gateway.kafka_address}/{name.partition('.')[2]}", *FLAGS)
    for name, keys in [("shorter", [10]), ("longer", [10, 11, 12, 13])]:
        broker.drop_table(name)
        send(broker.create_topic(name), *keys)
    send(broker.table("trimmed"), 4)
    broker.table("trimmed").write([{"value": None}], overwrite=True)

    with Gateway(broker.location, "--kafka-port", "0") as gateway:
        for name in ("shorter", "longer", "trimmed"):
            url = f"kafka://{gateway.kafka_address}/{name}"
            assert "does not have the offsets" in qtab.error("produce", "items", url, *FLAGS)

    assert keys_in(catalog) == [1, 2, 3]


def test_a_keys_newer_event_wins_in_a_topic_that_was_rescaled_before_its_first_use(qtab, catalog):
    topic = catalog.create_topic("events", 3)
    for version, buckets in enumerate([3, 5, 2]):
        topic.rescale(buckets)
        topic.write(
            {
                "key": b'{"id":%d}' % key,
                "value": json.dumps(debezium(None, {"id": key, "version": version})).encode(),
                "timestamp": datetime(2025, 1, 1 + version, tzinfo=UTC),
            }
            for key in range(20)
        )

    result = qtab.run("produce", "items", "topic://events", *FLAGS)

    assert (stored(catalog), result.stderr) == ([{"id": key, "version": 2} for key in range(20)], "")
    assert sum(topic.lag()["offset"].to_pylist()) == 60


def test_a_rescaled_topic_without_timestamps_gets_a_notice(qtab, catalog):
    topic = catalog.create_table("events", {"value": str}, buckets=2)
    topic.write([{"value": json.dumps(*inserts(1))}])
    topic.rescale(3)

    notices = [qtab.run("produce", "items", "topic://events", *FLAGS).stderr for _ in range(2)]

    assert ["has been rescaled" in notice for notice in notices] == [True, False]


def test_a_topic_whose_start_is_gone_is_applied_only_on_request(qtab, catalog):
    topic = catalog.create_topic("events")
    send(topic, 1, 2)
    topic.write([{"value": json.dumps(*inserts(3)).encode()}], overwrite=True)
    command = ("produce", "items", "topic://events", *FLAGS)

    assert "starts at offset 2" in qtab.error(*command)
    assert (keys_in(catalog), len(topic.consumers())) == ([], 0)
    qtab(*command, "--allow-missing-start")
    send(topic, 4)
    qtab(*command)

    assert keys_in(catalog) == [3, 4]


def test_a_topic_is_applied_to_its_end_though_its_last_records_were_rolled_back(qtab, catalog):
    topic = catalog.create_topic("events", 2)
    send(topic, 1, 2, 3, 4)
    snapshot = max(topic.snapshots()["snapshot_id"].to_pylist())
    send(topic, 5, 6, 7, 8)
    topic.rollback(snapshot)

    qtab("produce", "items", "topic://events", *FLAGS)

    assert keys_in(catalog) == [1, 2, 3, 4]


def test_a_mistyped_source_table_uses_no_event_up_and_another_choice_is_refused(qtab, catalog, file):
    catalog.create_table("items", {"id": int}, primary_key="id")
    file.write_text(lines([*inserts(1), debezium(None, {"id": 2}, table="users")]))
    command = ("produce", "items", file, *FLAGS)

    assert "No event so far is for 'itmes'" in qtab.run(*command, "--source-table", "itmes").stderr
    assert [qtab(*command, "--source-table", "items")[0]["rows"] for _ in range(2)] == [1, 0]
    assert "only the events of 'items'" in qtab.error(*command, "--source-table", "users")
    assert "only the events of 'items'" in qtab.error(*command)
    qtab(*command, "--source-table", "users", "--producer-id", "users")

    assert keys_in(catalog) == [1, 2]


@pytest.mark.parametrize(
    "arguments",
    [
        ("sync", "shop", "mysql://me:hunter2@127.0.0.1:1/shop"),
        ("mysql://me:hunter2@127.0.0.1:1/shop",),
        ("produce", "kafka://me:hunter2@127.0.0.1:1/events", *FLAGS),
        ("produce", f"kafka://me:hunter2{'x' * 80}@127.0.0.1:1/events", *FLAGS),
        ("sync", "mysql://me@127.0.0.1:1/shop&password=hunter2"),
        ("sync", "shop", "postgresql://me@127.0.0.1:1/shop?password=hunter2"),
        ("sync", "postgresql://me@127.0.0.1:1/shop?sslmode=disable;password=hunter2"),
    ],
)
def test_a_url_in_the_wrong_place_or_with_a_typo_does_not_show_its_password(qtab, arguments):
    result = qtab.run(*arguments)

    assert "Error" in result.stderr
    assert "hunter2" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--format", "debezuim-json"), "debezium-json, canal-json, maxwell-json"),
        ((*FLAGS, "--delimiter", ";"), "--delimiter"),
        ((*FLAGS, "--follow"), "--follow is for topic://"),
        ((*FLAGS, "--allow-missing-start"), "--allow-missing-start is for topic://"),
        ((*FLAGS, "--toast-nulls", "drop"), "keep or store"),
        (("--source-table", "items"), "--source-table"),
        (("--decimal-encoding", "plain"), "--decimal-encoding"),
        ((*FLAGS, "--decimal-encoding", "hex"), "base64 or plain"),
        (("--format", "canal-json", "--decimal-encoding", "plain"), "only for debezium-json"),
    ],
)
def test_flags_that_do_not_apply_are_refused(qtab, flags, said):
    assert said in qtab.error("produce", "items", *flags, input=CLEAN)


def test_a_bad_event_takes_none_of_those_on_its_line_to_the_dead_letter_table(qtab, catalog, file):
    bad = [{"op": "x"}, debezium(None, {"id": None})]
    file.write_text(json.dumps([*inserts(1), *bad, *inserts(2)]))

    qtab("produce", "items", file, *FLAGS, "--dead-letter", "bad")

    assert keys_in(catalog) == [1, 2]
    assert list(map(json.loads, catalog.table("bad").read()["_text"].to_pylist())) == bad


def test_broken_syntax_among_indented_events_does_not_hide_the_later_ones(qtab, catalog, file):
    file.write_text(json.dumps(inserts(1, 2, 3), indent=1).replace('"id": 2', '"id" 2'))

    assert f"line 17 of {file}" in qtab.error("produce", "items", file, *FLAGS, "--dead-letter", "bad")
    assert catalog.tables() == []


def test_a_log_line_in_brackets_above_the_events_is_one_bad_event(qtab, catalog, file):
    file.write_text("[2025-03-04 10:00:00] WARN Leader not available\n" + lines(inserts(1, 2)))

    (result,) = qtab("produce", "items", file, *FLAGS, "--dead-letter", "bad")

    assert (keys_in(catalog), result["bad_rows"]) == ([1, 2], 1)


@pytest.mark.parametrize(
    ("url", "flags", "said"),
    [
        ("kafka://me:hunter2?x@127.0.0.1:1/events?security_protocol=none", FLAGS, "security_protocol"),
        ("kafka://me:hunter2@127.0.0.1:1/events?ssl_cafile=missing.pem", FLAGS, "ssl_cafile"),
        ("kafka://127.0.0.1:1/events?ssl_cafile=ca.pem", FLAGS, "needs security_protocol=SSL"),
        ("kafka://me:hunter2", FLAGS, "URL cannot be read"),
        ("kafka+ssl://me:hunter2@127.0.0.1:1/events", FLAGS, "not a file"),
        ("kafka://me:hunter2@127.0.0.1:1/events", (), "--format debezium-json"),
    ],
)
def test_a_url_that_cannot_be_used_is_explained_and_its_password_is_kept_nowhere(
    qtab, catalog, url, flags, said
):
    table = catalog.create_table("items", {"id": int}, primary_key="id")

    message = qtab.error("produce", "items", url, *flags)

    assert said in message
    assert "hunter2" not in message + str(table.producers())


def test_input_that_does_not_go_on_from_the_last_is_applied_whole_with_a_notice(qtab, file):
    for keys in ([1, 2], [1]):
        file.write_text(lines(inserts(*keys)))
        result = qtab.run("produce", "items", file, *FLAGS)

    assert "does not start with the 2 event(s) applied last" in result.stderr
    assert json.loads(result.stdout)["rows"] == 1


@pytest.mark.parametrize("content", [CLEAN, json.dumps(EVENTS), json.dumps(EVENTS, indent=1)])
def test_events_are_found_wherever_the_file_is_cut(qtab, catalog, file, content, monkeypatch):
    monkeypatch.setattr("producers.cdc._events.files.FILE_CHUNK_BYTES", 7)
    file.write_bytes(content.replace("\n", "\r\n").encode())

    qtab("produce", "items", file, *FLAGS)

    assert stored(catalog) == ROWS
