"""llama.cpp's llama-server over HTTP."""
