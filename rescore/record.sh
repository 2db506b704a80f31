#!/usr/bin/env bash
# Records every run in rescore/runs and baselines/runs. Run it again to resume; finished runs are left as they are.
#
#   DATA      the public data sets, laid out as rescore/README.md shows
#   HARDWARE  the server's hardware, in words, for the manifests
#   ENDPOINT  a oneletter server          VLLM  the vLLM behind it
#   OUT       the folder to write rescore/runs and baselines/runs under; by default, this checkout
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
: "${DATA:?set it to the folder of public data sets}" "${HARDWARE:?set it to a description of the server}"
: "${ENDPOINT:=http://127.0.0.1:8009}" "${VLLM:=http://127.0.0.1:8890}" "${OUT:=$root}"

tasks=$(mktemp -d)
trap 'rm -r "$tasks"' EXIT

sample() { python3 "$root/rescore/samples.py" "$@" --data "$DATA" > "$tasks/$1.jsonl"; }

# run FOLDER NAME TASKS CONCURRENCY [FLAGS...]
run() {
  echo "$1/runs/$2.jsonl" >&2
  oneletter bench --results "$OUT/$1/runs/$2.jsonl" --tasks "$tasks/$3.jsonl" --concurrency "$4" \
    --endpoint "$ENDPOINT" --hardware "$HARDWARE" --timeout 7200 --retry-failed "${@:5}"
}

sample banking77
run rescore banking77 banking77 2 --options '{"wording": "v1"}'
run rescore banking77-pages banking77 6
sample banking255 --count 10
run rescore banking255 banking255 5
sample nlupp
run rescore nlupp nlupp 2
sample vader
run rescore vader vader 6

sample bbh --count 24 --max-chars 300
run baselines readout bbh 24
run baselines written bbh 24 --method written --max-tokens 640 --endpoint "$VLLM"
run baselines reasoned bbh 24 --method reasoned --max-tokens 640 --endpoint "$VLLM"

oneletter suite --sizes 256,1024,4096 > "$tasks/retrieval.jsonl"
run rescore retrieval retrieval 2
oneletter suite --sizes 256,1024,4096 --no-abstain > "$tasks/retrieval-none.jsonl"
run rescore retrieval-none retrieval-none 6 --options '{"none_of_these": true}'

reread='{"reread": 2}' reason='{"reason": {"max_tokens": 192, "deadline_s": 3600}}'
run rescore bbh-reread bbh 6 --options "$reread"
run rescore bbh-reason bbh 24 --options "$reason"
sample banking26 --count 24 --sort  # a reread's first order, which the engine then has cached
run rescore banking26 banking26 2
run rescore banking26-reread banking26 2 --options "$reread"
run rescore banking26-reason banking26 24 --options "$reason"
sample banking77 --count 40  # the first 40 of the 100 above
run rescore banking77-reread banking77 2 --options '{"reread": 2, "wording": "v1"}'
