"""Reads TFRecord files of `SequenceExample`, with protobuf and without TensorFlow."""

import functools
import struct
from collections.abc import Iterator
from typing import Any

from fastcl.data.samples import DataError

# The part of TensorFlow's schema that AudioSet uses: each message's fields, as name, number and
# type. A leading * marks a repeated field. On the wire, a map is a list of key and value.
_SCHEMA = {
    "SequenceExample": [("context", 1, "Features"), ("feature_lists", 2, "FeatureLists")],
    "Features": [("*entries", 1, "FeatureEntry")],
    "FeatureEntry": [("key", 1, "bytes"), ("value", 2, "Feature")],
    "FeatureLists": [("*entries", 1, "FeatureListEntry")],
    "FeatureListEntry": [("key", 1, "bytes"), ("value", 2, "FeatureList")],
    "FeatureList": [("*features", 1, "Feature")],
    "Feature": [("strings", 1, "BytesList"), ("integers", 3, "Int64List")],
    "BytesList": [("*values", 1, "bytes")],
    "Int64List": [("*values", 1, "int64")],
}


def sequence_examples(content: bytes) -> Iterator[tuple[dict[bytes, Any], dict[bytes, Any]]]:
    """The context and the feature lists of each record, by key."""
    from google.protobuf.message import DecodeError

    for number, record in enumerate(_records(content)):
        try:
            example = _example_class().FromString(record)
        except DecodeError:
            raise DataError(f"record {number} is not a SequenceExample") from None
        context, lists = example.context.entries, example.feature_lists.entries
        yield {e.key: e.value for e in context}, {e.key: e.value.features for e in lists}


def _records(content: bytes) -> Iterator[bytes]:
    """Each is framed as its length, that length's checksum, itself and its own checksum."""
    start = 0
    while start < len(content):
        (length,) = struct.unpack("<Q", _checked(content, start, 8))
        yield _checked(content, start + 12, length)
        start += length + 16


def _checked(content: bytes, start: int, length: int) -> bytes:
    end = start + length
    if end + 4 > len(content):
        raise DataError(f"is truncated in the record at byte {start}")
    if masked_checksum(part := content[start:end]) != content[end : end + 4]:
        raise DataError(f"is no TFRecord file, or a damaged one: bad checksum at byte {end}")
    return part


def masked_checksum(content: bytes) -> bytes:
    import google_crc32c

    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


@functools.cache
def _example_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    Field = descriptor_pb2.FieldDescriptorProto
    scalars = {"bytes": Field.TYPE_BYTES, "int64": Field.TYPE_INT64}
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, number, kind in fields:
            label = Field.LABEL_REPEATED if name[0] == "*" else Field.LABEL_OPTIONAL
            field = message.field.add(name=name.lstrip("*"), number=number, label=label)
            field.type = scalars.get(kind, Field.TYPE_MESSAGE)
            if kind not in scalars:
                field.type_name = f".{kind}"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("SequenceExample"))
