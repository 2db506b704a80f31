version: 2
models:
  laptop:
    kind: llama
    url: http://127.0.0.1:8080
