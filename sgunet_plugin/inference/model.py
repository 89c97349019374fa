"""A model file, opened in ONNX Runtime."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
from threadpoolctl import ThreadpoolController

from sgunet_plugin.errors import InputError, blaming
from sgunet_plugin.imaging.volume import Volume
from sgunet_plugin.inference.placement import Placement
from sgunet_plugin.inference.postprocessing import postprocess
from sgunet_plugin.inference.preprocessing import preprocess
from sgunet_plugin.inference.shipped import model_path
from sgunet_plugin.inference.spec import METADATA_KEY, decode_spec
from sgunet_plugin.inference.tiling import predict_margins
from sgunet_plugin.threads import checked_threads

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
#: Trying every kernel for each new size of scan takes longer than it saves.
CUDA_OPTIONS = {"cudnn_conv_algo_search": "HEURISTIC"}
FATAL_ONLY = 4

onnxruntime.disable_telemetry_events()


@dataclass
class Prepared:
    image: np.ndarray
    placement: Placement
    scan: Volume


class Model:
    """`ct`, `mr` or a model file, ready to segment any number of scans, from any thread."""

    def __init__(self, model: str | Path, threads: int | None = None, device: str = "cpu") -> None:
        self.threads = checked_threads(threads)
        self.path = model_path(model)
        self._libraries = ThreadpoolController()
        self._session = _open_session(self.path, self.threads, device)
        with blaming(self.path):
            self.metadata = self._session.get_modelmeta().custom_metadata_map
            if METADATA_KEY not in self.metadata:
                raise InputError("it is not an SGU-Net model file; make one with `sgunet export`")
            self.spec = decode_spec(self.metadata[METADATA_KEY])

    def logits(self, tile: np.ndarray) -> np.ndarray:
        try:
            return self._session.run(None, {self._session.get_inputs()[0].name: tile})[0]
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(f"{self.path} failed to run ({error}); export it again") from None

    def segment(self, scans: Sequence[Volume]) -> Volume:
        """The mask for one image per channel, on their grid."""
        return self.finish(self.prepare(scans))

    def prepare(self, scans: Sequence[Volume]) -> Prepared:
        """The first half of `segment`, after which a caller can let the scans' voxels go."""
        with self._one_blas_thread():
            image, placement = preprocess(scans, self.spec, self.threads)
        return Prepared(image, placement, scans[0].without_voxels())

    def finish(self, prepared: Prepared) -> Volume:
        """The second half of `segment`. It uses `prepared` up."""
        margins = predict_margins(prepared.image, self.spec, self.logits)
        del prepared.image
        with self._one_blas_thread():
            voxels, warnings = postprocess(margins, prepared.placement, self.spec, self.threads)
        return prepared.scan.with_labels(voxels, self.spec.names, warnings)

    def _one_blas_thread(self) -> AbstractContextManager:
        """Our own threads share out the slabs, so each matrix product gets one."""
        return self._libraries.limit(limits=1, user_api="blas")


def _open_session(path: Path, threads: int, device: str) -> onnxruntime.InferenceSession:
    if device not in PROVIDERS:
        raise InputError(f"device must be one of {', '.join(PROVIDERS)}, not {device!r}")
    no_device = InputError(
        "ONNX Runtime cannot use CUDA here; it needs a GPU, and onnxruntime-gpu[cuda,cudnn] in place of onnxruntime. "
        "Or use --device cpu"
    )
    if PROVIDERS[device] not in onnxruntime.get_available_providers():
        raise no_device
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = FATAL_ONLY
    options.enable_mem_pattern = False  # it would take a second set of buffers, and fresh memory is slow
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if device == "cuda":
        onnxruntime.set_default_logger_severity(FATAL_ONLY)
        with redirect_stdout(None):  # it lists what it cannot find, which the system may yet have
            onnxruntime.preload_dlls()  # CUDA and cuDNN, where pip installed them
    content = path.read_bytes()  # given bytes, it cannot follow a model's references to other files
    try:
        providers = [(PROVIDERS[device], CUDA_OPTIONS if device == "cuda" else {})]
        session = onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)
    except Exception as error:
        if "CUDA failure" in str(error):
            raise no_device from None
        raise InputError(f"{path}: it is not a readable model file ({error}); make one with `sgunet export`") from None
    if session.get_providers()[0] != PROVIDERS[device]:
        raise no_device
    return session
