"""A builder of ONNX graphs, and each of fastcl's ops in it. It needs the extra `onnx`."""
