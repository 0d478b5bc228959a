"""Change events from files and pipes.

Invariant: the position is a count of events and their checksum. Input that starts with exactly those events goes on
after them, so a load that was interrupted, or a file that has grown, repeats nothing.
"""

import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from producers._ingest.chunks import codec_of, decompress, open_path, peek, read_chunks
from producers._ingest.formats import refuse_other_formats
from producers._ingest.sources import Source, expand, is_file
from producers.cdc._events.event import Messages
from producers.cdc._events.framing import split_events
from producers.cdc._events.writer import Applied, ChangeWriter, buffer_of, check_writer, notifier_of
from producers.parsing.options import ReadOptions
from producers.parsing.text import decode
from queue_tables import InvalidArgumentError
from queue_tables.engine import arguments

FILE_CHUNK_BYTES = 2**18  # stays in the processor's cache. A pipe's chunks are commits, and so larger


def apply_files(
    writer: ChangeWriter,
    *sources: Source,
    again: bool = False,
    encoding: str | None = None,
    interruptible: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Applied:
    """Apply the events of files, patterns or a binary stream, in order. A stream is committed as it arrives.

    Files go on after the events that were applied last, if they start with those, unless `again`. If the writer
    was given a `producer_id`, so does a stream, which must then be a replay. Waiting for input happens inside
    `interruptible`.
    """
    check_writer(writer)
    arguments.check_flags(again=again)
    arguments.check_required_functions(interruptible=interruptible)
    inputs, notify = expand(sources), notifier_of(writer)
    encoding = ReadOptions(encoding=encoding).encoding  # which checks it
    are_files = all(map(is_file, inputs))
    stored = writer.position
    done = stored if isinstance(stored, dict) and stored.keys() == {"events", "crc32"} else None
    skipped = done["events"] if done and not again and (are_files or writer.producer_id) else 0
    while True:
        with closing(_pieces(inputs, encoding, interruptible)) as pieces:
            if _apply(writer, pieces, skipped, done["crc32"] if done and skipped else 0):
                return writer.applied
        if not are_files:
            raise InvalidArgumentError(
                f"The input does not start with the {skipped:,} events that were applied under this producer ID. "
                "Replay the same input, or use another ID."
            )
        notify(
            f"The input does not start with the {skipped:,} event(s) applied last, so all of it is applied."
        )
        skipped = 0


def _apply(
    writer: ChangeWriter, pieces: Iterator[tuple[str | None, Messages]], skipped: int, skipped_crc: int
) -> bool:
    """False, with nothing added, if the first `skipped` events are not the expected ones."""
    count = crc = 0
    for file, messages in pieces:
        while messages.values:
            if count < skipped:
                taken = min(skipped - count, len(messages.values))
            else:
                taken = buffer_of(writer).add(messages, until_full=True)
            count, crc = count + taken, _checksum(messages.cut(0, taken), crc)
            messages = messages.cut(taken)
            if count == skipped:
                if crc != skipped_crc:
                    return False
                notifier_of(writer)(
                    f"The first {skipped:,} event(s) were applied before, and are passed over."
                )
            elif count > skipped and (writer.is_full or (file is None and not messages.values)):
                writer.commit({"events": count, "crc32": crc})
    if count > skipped:
        writer.commit({"events": count, "crc32": crc})
    return count >= skipped


def _checksum(messages: Messages, crc: int) -> int:
    texts: Any = messages.values
    if any(messages.keys):
        texts = filter(None, chain.from_iterable(zip(messages.keys, texts, strict=True)))
    return zlib.crc32("".join(texts).encode(errors="surrogatepass"), crc)


def _pieces(
    inputs: Sequence[Path | BinaryIO],
    encoding: str | None,
    interruptible: Callable[[], AbstractContextManager[None]],
) -> Generator[tuple[str | None, Messages], None, None]:
    for one in inputs:
        with ExitStack() as stack:
            file = str(one) if is_file(one) else None
            stream = stack.enter_context(open_path(one)) if isinstance(one, Path) else one
            with interruptible():
                head, chunks = peek(read_chunks(stream, max_bytes=FILE_CHUNK_BYTES if file else None))
                refuse_other_formats(head)
                if codec := codec_of(head):
                    chunks = decompress(chunks, codec)
                pieces = split_events(decode(chunks, encoding), file)
            while True:
                with interruptible():
                    messages = next(pieces, None)
                if messages is None:
                    break
                yield file, messages
