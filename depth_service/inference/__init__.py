"""Loads and runs neural networks: with LiteRT, with ONNX Runtime, or with the fused kernels of `convolution`."""
