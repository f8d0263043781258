"""Protobuf classes for just the fields that an importer reads, so that no other tool is needed."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, struct_pb2

# By message and field: the field's number and type, with * where it repeats.
Schema = Mapping[str, Mapping[str, tuple[int, str]]]


def message_classes(messages: Schema, syntax: str = "proto2") -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(
        name="imported.proto", dependency=[struct_pb2.DESCRIPTOR.name], syntax=syntax
    )
    for name, fields in messages.items():
        message = schema.message_type.add(name=name)
        for field_name, (number, spelled) in fields.items():
            kind = spelled.removeprefix("*")
            label = kinds.LABEL_OPTIONAL if kind == spelled else kinds.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            if kind.islower():
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
            else:
                field.type, field.type_name = kinds.TYPE_MESSAGE, kind
    imported = descriptor_pb2.FileDescriptorProto.FromString(struct_pb2.DESCRIPTOR.serialized_pb)
    return message_factory.GetMessages([imported, schema])
