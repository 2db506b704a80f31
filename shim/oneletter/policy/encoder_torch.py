"""An encoder's network from safetensors, run by transformers on the CPU. It needs the `local` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from transformers import AutoModel
from transformers.utils import logging

from oneletter.files import read_document
from oneletter.policy.encoder_files import EncoderFiles

_UNUSED_PARTS = ("pooler.", "decoder.")
_ACTIVATIONS = {"Identity": torch.nn.Identity, "Tanh": torch.nn.Tanh, "ReLU": torch.nn.ReLU, "GELU": torch.nn.GELU}


class TorchNetwork:
    """The transformer, and the Dense modules that follow pooling. Code in an encoder's folder is never run."""

    pools = False
    parallel_runs = 1

    def __init__(self, files: EncoderFiles) -> None:
        with _quietly():
            model, report = AutoModel.from_pretrained(
                files.folder,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        missing = sorted(name for name in report["missing_keys"] if not name.startswith(_UNUSED_PARTS))
        if missing:  # transformers would fill them with random numbers
            raise ValueError(f"its weights lack {missing[0]}")
        if model.config.is_encoder_decoder or hasattr(model, "decoder"):
            model = model.get_encoder()
        self._model = model.eval()
        self._dense = torch.nn.Sequential(*(_dense_layer(files.folder / folder) for folder in files.dense))

    def run(self, windows: list[list[int]]) -> NDArray[np.float32]:
        ids = torch.tensor(windows)
        with torch.inference_mode():
            output = self._model(input_ids=ids, attention_mask=torch.ones_like(ids))
        return np.asarray(output.last_hidden_state)

    def project(self, pooled: NDArray[np.float32]) -> NDArray[np.float32]:
        with torch.inference_mode():
            return np.asarray(self._dense(torch.from_numpy(pooled)))


def _dense_layer(folder: Path) -> torch.nn.Module:
    config = read_document(folder / "config.json")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise ValueError(f"its Dense module has the activation {activation}")
    linear = torch.nn.Linear(config["in_features"], config["out_features"], bias=config.get("bias", True))
    torch.nn.ModuleDict({"linear": linear}).load_state_dict(load_file(folder / "model.safetensors"))
    return torch.nn.Sequential(linear, _ACTIVATIONS[activation]())


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep transformers' progress bar and its table of unused weights off the user's terminal."""
    verbosity, had_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()  # type: ignore[no-untyped-call]
