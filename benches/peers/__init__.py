"""The same work as refrain's, done by PyTorch and ONNX Runtime in their fastest forms."""
