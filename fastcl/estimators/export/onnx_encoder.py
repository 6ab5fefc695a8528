"""Puts an encoder, as torch exports it, before a classifier's own graph."""

import logging
import warnings
from typing import Any

import torch

from fastcl._errors import needing, one_line
from fastcl.estimators.export.front_ends import Network

with needing("onnx", "export"):
    import onnx

_JOINT = "fastcl_embedding"  # No value within an encoder has this name.
_OPSET = 18  # the earliest that torch writes
_MOST_BYTES = 2**31 - 2**27  # A file of ONNX holds 2 GiB, and the classifier needs some of that.


def behind(network: Network, classifier: Any) -> Any:
    """The `classifier`, an ONNX model, with the encoder's inputs in the place of its `x`."""
    size = sum(weight.nbytes for weight in network.module.parameters())
    if size > _MOST_BYTES:
        raise ValueError(f"the encoder has {size:,} bytes, and ONNX holds {_MOST_BYTES:,}")
    encoder = _exported(network)
    classifier = onnx.version_converter.convert_version(classifier, _OPSET)
    classifier.ir_version = encoder.ir_version
    return onnx.compose.merge_models(encoder, classifier, [(_JOINT, "x")], name="fastcl")


def _exported(network: Network) -> Any:
    axes = dict(enumerate(network.free_axes))
    log = logging.getLogger("torch.onnx")  # It lists the operators of libraries that are absent.
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                network.module,
                (*network.inputs.values(),),
                input_names=[*network.inputs],
                output_names=[_JOINT],
                dynamic_shapes=[axes for _ in network.inputs],
                opset_version=_OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = one_line(error.__cause__ or error)
        raise ValueError(f"torch cannot export this encoder: {cause}") from error
    finally:
        log.setLevel(level)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold the paths of this machine's source files.
    return program.model_proto
