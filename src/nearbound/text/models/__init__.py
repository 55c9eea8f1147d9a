"""Sentence models from Hugging Face or a folder, run on ONNX Runtime. They need the `embed` extra."""
