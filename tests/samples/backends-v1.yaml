version: 1
models:
  general:
    kind: readout
    url: http://127.0.0.1:8000
  clef-flash:
    kind: clef
    url: http://127.0.0.1:8001/v1
    profile: tickets.profile.json
  strands:
    kind: systemone
    url: http://127.0.0.1:8002/v1/systemone
    key_env: STRANDS_KEY
    max_options: 26
  jev-35b:
    kind: decide
    url: http://127.0.0.1:8003/v1/decide
