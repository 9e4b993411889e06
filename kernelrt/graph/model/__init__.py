"""The user's graph of ONNX nodes, its builder, and ONNX import and export."""
