"""What the families that turn text into a mel share: speaking, and the export with its ONNX graphs."""
