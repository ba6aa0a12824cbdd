"""Caffe's schema as real protobuf messages, built at first use so that plugins can add to it."""

from __future__ import annotations

import re
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from caffec.diagnostics import Diagnostic, Origin, quoted, suggest
from caffec.proto.notation import LIST_SUFFIX, describe, schema_error
from caffec.registry import load_plugins

Message: TypeAlias = Any


@dataclass
class Document:
    """A message, and where its parts were written."""

    message: Message
    origin: Origin = field(default_factory=Origin)


class Schema:
    """The declarations of Caffe, its forks and plugins, in a descriptor pool that nothing else shares."""

    def __init__(self) -> None:
        self._extensions: list[str] = []
        self._file: Any = None
        self._lock = threading.Lock()

    def extend(self, declarations: str) -> None:
        with self._lock:
            if declarations in self._extensions:
                return
            if self._file is not None:
                self._file = _build([*self._extensions, declarations])
            self._extensions.append(declarations)

    def file_descriptor(self) -> Any:
        if self._file is None:
            load_plugins()
            with self._lock:
                self._file = self._file or _build(self._extensions)
        return self._file


def _build(extensions: list[str]) -> Any:
    from google.protobuf.descriptor_pool import DescriptorPool

    folder = Path(__file__).parent
    paths = [folder / "caffe.schema", *sorted(folder.glob("forks/*.schema"))]
    caffe, *forks = (path.read_text(encoding="utf-8") for path in paths)
    file = describe(caffe, forks, extensions)
    try:
        return DescriptorPool().AddSerializedFile(file.SerializeToString())
    except TypeError as error:
        raise schema_error(str(error)) from error


_schema = Schema()


def extend(declarations: str) -> None:
    """Declare messages, enums, and new fields or enum values of existing ones (see `notation`):

        extend('''
            PixelShuffleParameter
                1 factor: uint32 = 2
            LayerParameter
                301 pixel_shuffle_param: PixelShuffleParameter
            PoolingParameter
                count_padding: bool = true
        ''')

    Call it when your module is imported. A later call works too, but gives every message a new class:
    messages made before it lack the new fields, and must be parsed again to be mixed with newer ones.
    """
    _schema.extend(declarations)


def file_descriptor() -> Any:
    """The protobuf FileDescriptor of the whole schema."""
    return _schema.file_descriptor()


def bvlc_file() -> Any:
    """The FileDescriptorProto of BVLC's own messages, without what forks and plugins add."""
    return describe(Path(__file__).with_name("caffe.schema").read_text(encoding="utf-8"), [], [])


def message_class(name: str) -> Any:
    from google.protobuf.message_factory import GetMessageClass

    descriptors = file_descriptor().message_types_by_name
    if name not in descriptors:
        raise Diagnostic(
            "unknown-message", f"the schema has no message {quoted(name)}", help=suggest(name, descriptors)
        )
    return GetMessageClass(descriptors[name])


def new(name: str, /, **fields: Any) -> Message:
    """A new message, such as `new("LayerParameter", name="relu1", type="ReLU")`."""
    return message_class(name)(**fields)


def to_text(message: Message) -> str:
    from google.protobuf import text_format

    text = text_format.MessageToString(message, as_utf8=True)
    return re.sub(rf"^( *\w+){LIST_SUFFIX}\b", r"\1", text, flags=re.MULTILINE) if LIST_SUFFIX in text else str(text)


def values_of(message: Message, field: str) -> list[Any]:
    """What was given for a field of which BVLC takes one value and a fork takes several; else its default."""
    return list(getattr(message, field + LIST_SUFFIX)) or [getattr(message, field)]


def enum_name(message: Message, field: str) -> str:
    """The name of the value that an enum field holds, such as "MAX"."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    return str(values[getattr(message, field)].name)


def is_repeated(field: Any) -> bool:
    # The one test of a FieldDescriptor that every supported release of protobuf answers.
    return isinstance(field.default_value, list)
