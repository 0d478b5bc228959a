"""The record codec is an undocumented part of aiokafka. An upgrade that changes it fails here."""

import io

import pytest
from kio.records.readers import read_batch
from kio.records.schema import NewRecordBatch, RecordHeader
from kio.records.writers import write_batch

from producers.kafka import KafkaRecords
from queue_gateway.kafka import KafkaServer, _record_codec
from queue_gateway.kafka._batches import checked_header, decode_batch
from queue_gateway.kafka._record_codec import encode_batches
from queue_tables import MissingDependencyError

RECORDS = KafkaRecords([b"k", None], [None, b"v"], [[("h", b"1"), ("h", None)], [("g", b"")]], [1000, 3000])


def test_another_codec_reads_what_ours_writes_and_writes_what_ours_reads():
    (encoded,) = encode_batches([7, 8], RECORDS)

    theirs = read_batch(encoded.data, 0)[0].records
    write_batch(
        buffer := io.BytesIO(),
        NewRecordBatch(producer_id=-1, producer_epoch=-1, base_sequence=-1, attributes=0, records=theirs),
    )

    assert [(one.offset, one.key, one.value) for one in theirs] == [(7, b"k", None), (8, None, b"v")]
    assert theirs[0].headers == (RecordHeader(key=b"h", value=b"1"), RecordHeader(key=b"h", value=None))
    assert decode_batch(checked_header(buffer.getvalue()), buffer.getvalue(), 1000).records == RECORDS


@pytest.mark.parametrize("changed", [lambda: None, lambda batch: []], ids=["its arguments", "its result"])
def test_a_gateway_does_not_start_with_a_codec_that_has_changed(monkeypatch, changed):
    monkeypatch.setattr(_record_codec, "DefaultRecordBatch", changed)

    with pytest.raises(MissingDependencyError, match=r"has changed a part .* pip install aiokafka=="):
        KafkaServer(tables=None)
