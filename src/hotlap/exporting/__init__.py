"""A policy as a file that needs no Hotlap: an ONNX graph, a C header or a NumPy module."""
