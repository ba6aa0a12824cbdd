"""What protoc would generate: a class for each message, each top-level enum, and that enum's values.

Names are looked up on each use, because a plugin imported later may extend the schema.
"""

from typing import Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from caffec import proto


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if not name.startswith("__"):
        file = proto.file_descriptor()
        if name == "DESCRIPTOR":
            return file
        if name in file.message_types_by_name:
            return proto.message_class(name)
        for enum in file.enum_types_by_name.values():
            if name == enum.name:
                return EnumTypeWrapper(enum)
            if name in enum.values_by_name:
                return enum.values_by_name[name].number
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    file = proto.file_descriptor()
    values = [name for enum in file.enum_types_by_name.values() for name in enum.values_by_name]
    return ["DESCRIPTOR", *file.message_types_by_name, *file.enum_types_by_name, *values]
