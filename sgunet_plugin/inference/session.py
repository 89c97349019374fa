"""A model file's network, in ONNX Runtime."""

import os
import re
from contextlib import redirect_stdout

import numpy as np
import onnxruntime

from sgunet_plugin.errors import InputError

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
#: Trying every kernel for each new size of scan takes longer than it saves.
CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC"}
FATAL_ONLY = 4
NO_CUDA = (
    "ONNX Runtime cannot use CUDA here; it needs a GPU, and onnxruntime-gpu[cuda,cudnn] in place of onnxruntime. "
    "Or use --device cpu"
)
#: ONNX Runtime's errors share no base class, so only their words tell them apart.
OUT_OF_MEMORY = re.compile(
    "MemoryError|bad.alloc|failed to allocate|out of memory|cannot allocate memory", re.IGNORECASE
)
#: How protobuf encodes the key of the entry in which a tensor names another file.
EXTERNAL_DATA = b"\x0a\x08location\x12"

onnxruntime.disable_telemetry_events()


class Session:
    def __init__(self, content: bytes, threads: int, device: str) -> None:
        if device not in PROVIDERS:
            raise InputError(f"device must be one of {', '.join(PROVIDERS)}, not {device!r}")
        if PROVIDERS[device] not in onnxruntime.get_available_providers():
            raise InputError(NO_CUDA)
        if EXTERNAL_DATA in content:
            raise InputError("it keeps tensors in other files (external data); export it again as one file")
        if device == "cuda":
            onnxruntime.set_default_logger_severity(FATAL_ONLY)
            with redirect_stdout(None):  # it lists what it cannot find, which the system may yet have
                onnxruntime.preload_dlls()  # CUDA and cuDNN, where pip installed them
        providers = [(PROVIDERS[device], CUDA_OPTIONS if device == "cuda" else {})]
        try:
            self._session = onnxruntime.InferenceSession(content, _options(threads), providers, enable_fallback=False)
            self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        except UnicodeDecodeError:
            raise InputError("its metadata is not UTF-8 text; copy or export it again") from None
        except Exception as error:
            unreadable = f"it is not a readable model file ({error}); make one with `sgunet export`"
            raise _refusal(error, NO_CUDA if "CUDA failure" in str(error) else unreadable) from None
        if self._session.get_providers()[0] != PROVIDERS[device]:
            raise InputError(NO_CUDA)

    def logits(self, tile: np.ndarray) -> np.ndarray:
        try:
            return self._session.run(None, {self._session.get_inputs()[0].name: tile})[0]
        except Exception as error:
            raise _refusal(error, f"the model failed to run ({error}); export it again") from None


def _options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = FATAL_ONLY
    options.enable_mem_pattern = False  # it would take a second set of buffers, and fresh memory is slow
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # However a reference to another file is encoded, it is looked for where no file can be.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    return options


def _refusal(error: Exception, otherwise: str) -> Exception:
    return MemoryError() if OUT_OF_MEMORY.search(repr(error)) else InputError(otherwise)
