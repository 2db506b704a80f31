"""The engines that read labels: vLLM over HTTP, and the embedded model."""
