"""Ending Kafka's transactions in one table: copying their verdicts from the decision documents into the journal.

Anyone may do that, any number of times, and may abort a transaction that has expired. A verdict counts only for
rows that are undecided in the entry before it, so one that is late or repeated does no harm.

A barrier needs a moment without undecided rows, which overlapping transactions never leave. So it says in the
journal that it is waiting, and transactions that are new to the table then give way for a short time.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import count

from msgspec.structs import replace

from queue_tables.core.commit.prepares import patience_seconds
from queue_tables.core.commit.puts import EntryPut
from queue_tables.core.metadata.decisions import DecisionDocument, has_expired, warehouse_of
from queue_tables.core.metadata.head import Head
from queue_tables.core.metadata.journal_entries import EntryContent, JournalEntry, TransactionNote
from queue_tables.core.metadata.open_transactions import NO_TRANSACTIONS, Undecided
from queue_tables.core.metadata.state import StateChanges, StateEditor, WatermarkSource
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.metadata.watermarks import table_watermark
from queue_tables.errors import DeadlineExceededError, QueueTablesError
from queue_tables.runtime import Deadline

# The hard bound on a journal that waits for a transaction. Whoever opens the table reads all of it.
MAX_WAITING_SNAPSHOTS, MAX_WAITING_BYTES = 16, 256 * 2**20
STILL_OPEN = "A Kafka transaction is open in it. Try again once that has ended or timed out."
_WANTED_MS = 10_000
_LOSSES_BEFORE_QUEUEING = 2


class UndecidedRowsError(QueueTablesError):
    """A Kafka transaction has to end before this commit. Nothing was stored."""

    def __init__(self) -> None:
        super().__init__(STILL_OPEN)


def record_verdicts(store: TableStore, verdicts: Mapping[str, bool], deadline: Deadline) -> None:
    """Store verdicts, by token, for the rows that are undecided in the last known head. True is for a commit."""

    def note(head: Head) -> TransactionNote | None:
        due = {token: one for token, one in verdicts.items() if token in head.transactions.undecided}
        return TransactionNote(verdicts=due) if due else None

    _append(store, note, deadline)


def look_up_verdicts(
    store: TableStore, rows: Iterable[Undecided], deadline: Deadline, *, aborts: bool = False
) -> dict[str, bool]:
    """The verdicts that there are. Transactions that have expired are aborted first, and with `aborts` all are."""
    verdicts = {}
    for ticket in (one.ticket for one in rows):
        document = DecisionDocument(warehouse_of(store.storage), ticket.key)
        verdict = deadline.retrying(document.read).verdict_on(ticket)
        if verdict is None and (aborts or has_expired(ticket, store.runtime.now_ms())):
            verdict = document.abort(ticket, deadline)
        if verdict is not None:
            verdicts[ticket.token] = verdict != "aborted"
    return verdicts


def settle_overdue(store: TableStore, head: Head, deadline: Deadline, *, only_expired: bool = False) -> None:
    """End what a gateway has left behind. For transactions that have just begun, it makes no request."""
    now_ms, patience_ms = store.runtime.now_ms(), 1000 * patience_seconds(store)
    overdue = [
        one
        for one in head.transactions.undecided.values()
        if has_expired(one.ticket, now_ms) or (not only_expired and abs(now_ms - one.since_ms) > patience_ms)
    ]
    if verdicts := look_up_verdicts(store, overdue, deadline):
        record_verdicts(store, verdicts, deadline)


def is_past_hard_bound(head: Head) -> bool:
    """Whether the journal has grown too much behind its oldest transaction. It counts once for each snapshot."""
    if head.is_open or head.cuttable_id > head.snapshot.id:
        return False
    size_bytes = sum(entry.size_bytes for entry in head.entries)
    return head.sealed_id - head.snapshot.id >= MAX_WAITING_SNAPSHOTS or size_bytes >= MAX_WAITING_BYTES


def abort_oldest(store: TableStore, deadline: Deadline) -> None:
    """For a writer that has met the hard bound."""
    if is_past_hard_bound(head := store.known_head()) and (oldest := head.transactions.oldest):
        record_verdicts(store, look_up_verdicts(store, [oldest], deadline, aborts=True), deadline)


def heads_while_waiting(store: TableStore, deadline: Deadline) -> Iterator[Head]:
    """The head, again and again until the deadline. In between it pauses, and ends overdue transactions."""
    runtime, began = store.runtime, store.runtime.monotonic()
    while deadline.remaining:
        yield (head := deadline.retrying(store.poll_head))
        deadline.outlast_kafka_transaction()
        settle_overdue(store, head, deadline)
        if store.known_commit_number == head.commit_number:
            seconds = max(pause_seconds(store), min((runtime.monotonic() - began) / 20, 0.25))
            runtime.sleep(min(seconds, deadline.remaining))


def wait_for_all_verdicts(store: TableStore, deadline: Deadline) -> None:
    """For a barrier. It also returns at the deadline."""

    def note(head: Head) -> TransactionNote | None:
        now_ms, transactions = store.runtime.now_ms(), head.transactions
        if not transactions.undecided or _WANTED_MS / 2 < transactions.wanted_until_ms - now_ms <= _WANTED_MS:
            return None
        return TransactionNote(wanted_until_ms=now_ms + _WANTED_MS)

    for head in heads_while_waiting(store, deadline):
        if not head.transactions.undecided:
            return
        _append(store, note, deadline)


def is_wanted(store: TableStore, head: Head) -> bool:
    """Whether a barrier is waiting. That ends with the cut that it makes."""
    return 0 < head.transactions.wanted_until_ms - store.runtime.now_ms() <= 2 * _WANTED_MS


def pause_seconds(store: TableStore) -> float:
    return 0.1 if store.storage.remote else 0.01


def abort_undecided(store: TableStore, entries: Sequence[JournalEntry]) -> bool:
    """For a repair, which cannot keep rows undecided. True if any transaction in these entries was still open."""
    rows, deadline = NO_TRANSACTIONS.after(entries, None).undecided.values(), Deadline(store.runtime)
    was_open = len(look_up_verdicts(store, rows, deadline)) < len(rows)
    look_up_verdicts(store, rows, deadline, aborts=True)
    return was_open


def without_uncommitted_rows(store: TableStore, entries: Sequence[JournalEntry]) -> list[JournalEntry]:
    """For a repair: the entries with holes for the rows that are not known to be committed. It writes nothing."""
    transactions, verdicts = NO_TRANSACTIONS.after(entries, None), {}
    for token, one in transactions.undecided.items():
        verdict = DecisionDocument(warehouse_of(store.storage), one.ticket.key).read().verdict_on(one.ticket)
        verdicts[token] = verdict in ("committed", "finished")
    files_of = transactions.with_verdicts(verdicts).files_of
    return [replace(one, content=replace(one.content, files=files_of(one))) for one in entries]


def _append(
    store: TableStore, note_for: Callable[[Head], TransactionNote | None], deadline: Deadline
) -> None:
    """Add an entry with only a note, unless none is called for. No bound stops it, as it is what ends the wait."""
    writer, queue = store.writer, store.snapshots.commit_queue

    def attempt() -> None:
        with ExitStack() as held:
            if not writer.lock.acquire(timeout=deadline.remaining):
                raise _too_slow(store)
            held.callback(writer.lock.release)
            for losses in count(_LOSSES_BEFORE_QUEUEING if queue.has_waiting_writers else 0):
                if losses == _LOSSES_BEFORE_QUEUEING:
                    held.enter_context(queue.turn(deadline))
                head = store.head() if losses else store.known_head()
                if (note := note_for(head)) is None or EntryPut(
                    store, head, _entry(store, head, note), {}
                ).attempt():
                    return
                if not deadline.remaining:
                    raise _too_slow(store)

    if note_for(store.known_head()) is not None:
        deadline.retrying(attempt)
        store.note_commit()


def _entry(store: TableStore, head: Head, note: TransactionNote) -> EntryContent:
    """The event times of a transaction's rows count only here, with its commit."""
    editor, now_ms, watermark_ms = (
        StateEditor(head.written_state),
        store.runtime.now_ms(),
        head.last_commit.watermark,
    )
    for token, is_committed in note.verdicts.items():
        if not is_committed:
            editor.raise_counter("holes_at", head.holes_at or head.next_slot.snapshot_id)
            continue
        for source, event_ms in head.transactions.undecided[token].watermarks.items():
            earlier = editor.state.watermarks.get(source)
            reported = WatermarkSource(max(event_ms, earlier.watermark_ms) if earlier else event_ms, now_ms)
            editor.put("watermarks", source, reported)
    if editor.entries:
        idle_ms = store.schemas.definition.options.watermark_idle_ms
        watermark_ms = table_watermark(editor.state, watermark_ms, now_ms, idle_ms)
    seal = EntryContent(store.writer.id, store.writer.sequence, head.time_ms, watermark_ms)
    return replace(
        seal, is_last=False, changes=StateChanges(editor.entries, editor.counters), transactions=note
    )


def _too_slow(store: TableStore) -> DeadlineExceededError:
    return DeadlineExceededError(f"Other writers kept a transaction in {store.name} from ending. Try again.")
