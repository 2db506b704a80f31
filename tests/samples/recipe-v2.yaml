version: 2
extends: h100
docker:
  shm-size: 16g
  cap-add: [IPC_LOCK]
kubernetes:
  replicas: 3
  image: registry.example/oneletter:0.1.0
