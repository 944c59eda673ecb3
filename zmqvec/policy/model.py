"""A model that is ready for rollouts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import load_external_data_for_model, uses_external_data
from onnx.inliner import inline_local_functions

from zmqvec.policy.checker import check_model
from zmqvec.policy.graph import prepare, signature_of
from zmqvec.policy.signature import Signature


class Model:
    """One version of a policy, with its random nodes made inputs. It never changes."""

    def __init__(self, data: bytes, signature: Signature) -> None:
        self.data, self.signature = data, signature

    @classmethod
    def read(cls, data: bytes, *, trusted: bool) -> Model:
        """Raises ValueError, which is a ForbiddenModelError for what only a trusted model may do."""
        proto = parse(data)
        if not trusted:
            check_model(proto)
        prepare(proto)
        return cls(proto.SerializeToString(), signature_of(proto))

    @classmethod
    def read_own(cls, data: bytes, folder: Path | None) -> Model:
        """Read the caller's own model, and make it whole. Its weights may lie in other files of `folder`."""
        proto = parse(data)
        if any(map(uses_external_data, proto.graph.initializer)):
            if folder is None:
                raise ValueError(
                    "the model keeps its weights in another file, so give its path, not its bytes"
                )
            try:
                load_external_data_for_model(proto, str(folder))
            except (OSError, onnx.checker.ValidationError) as error:
                raise ValueError(f"its weights are in another file, which cannot be read: {error}") from None
        return cls.of(inline_local_functions(proto) if proto.functions else proto)

    @classmethod
    def of(cls, proto: onnx.ModelProto) -> Model:
        """Prepare the caller's own model, in place. Raises ValueError."""
        each: Any
        for each in (proto, proto.graph, *proto.graph.node, *proto.graph.initializer):
            each.ClearField("doc_string")  # Exporters note stack traces, with the paths of the user's files.
            each.ClearField("metadata_props")
        prepare(proto)
        return cls(proto.SerializeToString(), signature_of(proto))

    def weight_shapes(self) -> list[tuple[int, ...]]:
        """Return the distinct shapes of its matrices. Exporters merge equal ones, so counts vary."""
        return sorted({(*each.dims,) for each in parse(self.data).graph.initializer if len(each.dims) > 1})


def parse(data: bytes) -> onnx.ModelProto:
    """Raises ValueError."""
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.output:
        hint = ". For a file of `torch.save`, use Policy.from_torch" * data.startswith(b"PK")
        raise ValueError(f"these {len(data):,} bytes are not an ONNX model, or not all of one{hint}")
    return proto
