"""Device-specific code: memory, kernel launches and onnxruntime sessions."""
