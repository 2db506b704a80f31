"""An encoder's network as an ONNX graph, run by onnxruntime on the CPU."""

import os

import numpy as np
from numpy.typing import NDArray

from oneletter import runtime
from oneletter.policy.encoder_files import EncoderFiles
from oneletter.policy.onnx_graph import POOLED_OUTPUT, quantizes_dynamically

_MOST_THREADS = 4


class OnnxNetwork:
    """An ONNX graph, ready to run.

    A dynamically quantised graph takes each activation's scale from the whole batch, so a window's vector would
    depend on its neighbours. It gets one window a run, and each thread makes runs of its own. In any other graph,
    the threads share one run.
    """

    def __init__(self, files: EncoderFiles) -> None:
        runtime.switch_off_telemetry()  # again, as a program may have changed its environment since it imported us
        import onnxruntime

        self._runs_singly = quantizes_dynamically(files.network)
        options = onnxruntime.SessionOptions()
        if self._runs_singly:
            self.parallel_runs, options.intra_op_num_threads = _thread_count(), 1
            options.add_free_dimension_override_by_name("batch_size", 1)  # the graph then does less on each run
        else:
            self.parallel_runs, options.intra_op_num_threads = 1, _thread_count()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the event loop needs a core too
        options.log_severity_level = 4
        # The Hub's cache is made of links, and onnxruntime refuses weights whose link leads out of the graph's folder.
        # So we open those ourselves. Releases that lack this call follow any link.
        linked = {name: np.memmap(path, mode="r") for name, path in files.weights.items() if path.is_symlink()}
        if linked and hasattr(options, "add_external_initializers_from_files_in_memory"):
            sizes = [len(data) for data in linked.values()]
            options.add_external_initializers_from_files_in_memory(list(linked), list(linked.values()), sizes)
        self._session = onnxruntime.InferenceSession(str(files.network), options, ["CPUExecutionProvider"])
        self._inputs = [tensor.name for tensor in self._session.get_inputs()]
        outputs = [tensor.name for tensor in self._session.get_outputs()]
        self.pools = POOLED_OUTPUT in outputs
        self._output = POOLED_OUTPUT if self.pools else outputs[0]

    def run(self, windows: list[list[int]]) -> NDArray[np.float32]:
        ids = np.array(windows, dtype=np.int64)
        feed = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
            "position_ids": np.tile(np.arange(ids.shape[1], dtype=np.int64), (len(ids), 1)),
        }
        unknown = [name for name in self._inputs if name not in feed]
        if unknown:
            raise ValueError(f"the graph needs the input {unknown[0]}, and an encoder is given only {', '.join(feed)}")
        size = 1 if self._runs_singly else len(windows)
        outputs = []
        for start in range(0, len(windows), size):
            part = {name: feed[name][start : start + size] for name in self._inputs}
            outputs += self._session.run([self._output], part)
        return np.concatenate(outputs)

    def project(self, pooled: NDArray[np.float32]) -> NDArray[np.float32]:
        return pooled


def _thread_count() -> int:
    given = os.environ.get("OMP_NUM_THREADS", "")
    if given.isdecimal() and int(given) > 0:
        return int(given)
    return min(runtime.usable_cpus(), _MOST_THREADS)
