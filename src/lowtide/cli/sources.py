"""Where a command's model comes from: a transformers config, or a function of the user's."""

from __future__ import annotations

import importlib
import inspect
import runpy
import sys
from typing import Any

import torch
from torch import nn

from _lowtide_command import format_error

from .. import _torch
from ..bench.workload import Workload, find_loss
from ..errors import LowtideError
from ..files import expand_path
from .config import USE_A_FUNCTION, read_config
from .job import Job, Source, find_block_names, prepare_for_training
from .shape_only import ShapeOnlyMode

_DEFAULT_SEQ = 1024
_TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "IMAGE_CLASSIFICATION",
)


def open_source(job: Job, device: torch.device) -> Source:
    """`device` is where the tensors are created, which for an estimate is not the job's device."""
    file, _, function = job.model.rpartition(":")
    if job.model.endswith(".py"):
        raise LowtideError(f"Name the function that makes the model too, as in {job.model}:build.")
    if file.endswith(".py"):
        return _FunctionSource(job, device, file, function)
    if file and function.isidentifier() and not expand_path(job.model).exists():
        raise LowtideError(f"{job.model} is neither a model id nor a directory. Name a function as in train.py:build.")
    return _ConfigSource(job, device)


class _ConfigSource:
    """Weights are random: their values change neither memory nor time, and they need no download."""

    def __init__(self, job: Job, device: torch.device) -> None:
        try:
            transformers = importlib.import_module("transformers")
        except ImportError:
            raise LowtideError(f'Reading {job.model} needs transformers: pip install "lowtide[hf]".') from None
        transformers.logging.set_verbosity_error()
        self._job, self._device = job, device
        config, quantization = read_config(transformers, job.model)
        if quantization and not any(isinstance(mode, ShapeOnlyMode) for mode in _torch.get_active_modes()):
            raise LowtideError(f"{job.model} is quantized, so it cannot be measured from its config. {USE_A_FUNCTION}")
        self._config, self._text = config, config.get_text_config()
        config.use_cache = self._text.use_cache = False
        cls = _find_model_class(transformers, config)
        self._input = cls.main_input_name if isinstance(cls.main_input_name, str) else cls.main_input_name[0]
        if self._input not in ("input_ids", "pixel_values", "input_features"):
            raise LowtideError(f"lowtide cannot generate {self._input} for {cls.__name__}. {USE_A_FUNCTION}")

        self._dtype = getattr(torch, job.dtype) if job.dtype else config.dtype or torch.float32
        with device:
            self._model = prepare_for_training(job, _build_model(cls, config, self._dtype, job.model), quantization)

        self.max_length = self._get_position_count()
        self.batch: int | None = job.batch or 1
        self.seq: int | None = job.seq or min(_DEFAULT_SEQ, self.max_length or _DEFAULT_SEQ)
        if self._input != "input_ids" and not config.is_encoder_decoder:
            if job.seq:
                raise LowtideError(f"{cls.__name__} takes no tokens, so leave out --seq.")
            self.seq = None
        elif (
            job.seq
            and self.max_length
            and job.seq > self.max_length
            and not getattr(self._text, "rope_parameters", None)
        ):
            raise LowtideError(f"--seq {job.seq} is more than the {self.max_length} positions that {job.model} has.")

    def _get_position_count(self) -> int | None:
        limits = (getattr(self._text, name, None) for name in ("max_target_positions", "max_position_embeddings"))
        limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
        for name, table in self._model.named_modules():
            if limit and "position" in name and isinstance(table, nn.Embedding) and table.padding_idx is not None:
                return limit - table.padding_idx - 1  # RoBERTa-style models number positions after `padding_idx`
        return limit

    def create_workload(self, batch: int | None, seq: int | None) -> Workload:
        assert batch
        model, config, name = self._model, self._config, type(self._model).__name__
        inputs: dict[str, Any] = {}
        with self._device:
            ids = torch.randint(getattr(self._text, "vocab_size", 1), (batch, seq or 1))
            shape = self._get_input_shape()
            inputs[self._input] = torch.randn(batch, *shape, dtype=self._dtype) if shape else ids
            if name.endswith("TokenClassification"):
                inputs["labels"] = ids % config.num_labels
            elif name.endswith("Classification"):
                config.problem_type = "single_label_classification" if config.num_labels > 1 else "regression"
                inputs["labels"] = torch.zeros(batch, dtype=torch.long if config.num_labels > 1 else self._dtype)
            elif name.endswith("QuestionAnswering"):
                inputs["start_positions"] = inputs["end_positions"] = torch.zeros(batch, dtype=torch.long)
            elif seq:
                inputs["labels"] = ids
            else:
                raise LowtideError(f"lowtide cannot generate labels for {name}. {USE_A_FUNCTION}")
        return Workload(model, inputs, find_block_names(model), autocast=self._job.autocast)

    def _get_input_shape(self) -> tuple[int, ...]:
        """The shape of one example, or () for tokens."""
        config = getattr(self._config, "vision_config", self._config)
        if self._input == "pixel_values":
            size = getattr(config, "image_size", 224)
            return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
        return (config.num_mel_bins, 2 * config.max_source_positions) if self._input == "input_features" else ()


def _build_model(cls: Any, config: Any, dtype: torch.dtype, name: str) -> nn.Module:
    try:
        model: nn.Module = cls._from_config(config, dtype=dtype)
    except LowtideError:
        raise
    except Exception as error:
        raise LowtideError(f"Cannot build {cls.__name__} from the config of {name}: {format_error(error)}") from error
    return model


def _find_model_class(transformers: Any, config: Any) -> Any:
    """The config's own class if that computes a loss, or else the default class for training."""
    own = [getattr(transformers, str(name), None) for name in config.architectures or ()]
    mappings = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS]
    for found in (*own, *(mapping[type(config)] for mapping in mappings if type(config) in mapping)):
        cls: Any = found[0] if isinstance(found, tuple) else found
        is_model = isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
        if is_model and {"labels", "start_positions"} & inspect.signature(cls.forward).parameters.keys():
            return cls
    raise LowtideError(f"lowtide knows no usual way to train a {config.model_type} model. {USE_A_FUNCTION}")


class _FunctionSource:
    """Returns (model, inputs) or (model, inputs, loss). It may take `batch` and `seq`."""

    max_length: int | None = None

    def __init__(self, job: Job, device: torch.device, file: str, name: str) -> None:
        path = expand_path(file)
        if not path.is_file():
            raise LowtideError(f"There is no file {file}.")
        sys.path.insert(0, str(path.resolve().parent))  # as when Python runs a script
        function = runpy.run_path(str(path), run_name=path.stem).get(name)
        if not callable(function):
            raise LowtideError(f"{file} has no function {name}.")
        self._job, self._device, self._function = job, device, function
        self.batch, self.seq = (
            self._resolve_size("batch", job.batch, 1),
            self._resolve_size("seq", job.seq, _DEFAULT_SEQ),
        )

    def _resolve_size(self, name: str, requested: int | None, default: int) -> int | None:
        parameter = inspect.signature(self._function).parameters.get(name)
        if parameter is not None:
            return requested or (parameter.default if isinstance(parameter.default, int) else default)
        if requested:
            raise LowtideError(f"--{name} needs {self._job.model} to take an argument called {name}.")
        return None

    def create_workload(self, batch: int | None, seq: int | None) -> Workload:
        job = self._job
        returned = self._function(**{name: size for name, size in (("batch", batch), ("seq", seq)) if size})
        if not (isinstance(returned, tuple) and len(returned) in (2, 3) and isinstance(returned[0], nn.Module)):
            raise LowtideError(f"{job.model} must return (model, inputs) or (model, inputs, loss).")
        model, inputs, loss = returned[0], returned[1], returned[2] if len(returned) == 3 else find_loss
        dtype = getattr(torch, job.dtype) if job.dtype else None

        def move_to_device(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._device, dtype if tensor.is_floating_point() else None)

        model = prepare_for_training(job, model.to(self._device, dtype))
        if hasattr(inputs, "keys"):
            arguments: Any = (), dict(inputs)
        else:
            arguments = tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), {}
        args, kwargs = _torch.map_instances(torch.Tensor, move_to_device, arguments)
        return Workload(model, kwargs, find_block_names(model), loss, args, divisible=False, autocast=job.autocast)
