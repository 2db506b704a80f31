version: 1
name: office
summary: Flash-Next on the second card, with images and a longer context
extends: h100
gpus: 1
weights:
  folder: models/flash next
env:
  ONELETTER_REPEATABLE: 1
args:
  max-model-len: 32768
  language-model-only: null
shim:
  port: 8100
  profile: tickets.profile.json
switches:
  short:
    summary: A short context
    args: {max-model-len: 4096}
