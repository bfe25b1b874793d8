"""Finds a checkpoint's files, in a folder or on the Hub, and reads them. Only JSON and safetensors are opened."""

import os
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from ...errors import MmaError
from ...runtime.files import read_json

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")

# Transformers first asks a quantiser for each tensor's type in this release, and safetensors first reads with `pread`.
_OLDEST = {"transformers": "5.21", "safetensors": "0.8"}
# AutoGPTQ, AutoAWQ and auto-round write these beside config.json. The first two need not name their method.
_SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "quantization_config.json": None}
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


class Folder:
    """A folder, or a repository on the Hub, whose files are downloaded as they are asked for."""

    def __init__(self, name: str | os.PathLike[str], **hub_options: Any) -> None:
        require_transformers()
        self.name = os.path.expanduser(name)
        self.options = {key: value for key, value in hub_options.items() if value is not None}
        self.is_local = os.path.isdir(self.name)
        if not self.is_local and (isinstance(name, os.PathLike) or self.name.startswith((".", "/", "~"))):
            raise MmaError(f"There is no folder {self.name}.")

    def find(self, filename: str, *, required: bool = False) -> Path | None:
        from transformers.utils import cached_file

        if self.is_local:
            path = Path(self.name, self.options.get("subfolder", ""), filename)
            return path if path.is_file() else None
        raises = {f"_raise_exceptions_for_{cause}": required for cause in ("missing_entries", "connection_errors")}
        try:
            found = cached_file(self.name, filename, **self.options, **raises)
        except (OSError, ValueError) as error:
            raise MmaError(why_not_loaded(self.name, error)) from error
        return Path(found) if found else None

    def config(self, **overrides: Any) -> tuple[Any, Path, dict[str, Any]]:
        """Returns the model's config, the file that describes its quantisation, and the overrides that are not its."""
        import transformers
        from huggingface_hub.errors import StrictDataclassError

        if not (path := self.find("config.json", required=True)):
            raise MmaError(f"The folder {self.name} has no config.json, so it holds no Transformers model.")
        values = read_object(path)
        kind = values.get("model_type")
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            remote = " The folder's own code is never run." if "auto_map" in values else ""
            raise MmaError(f"{path} has the model_type {kind!r}, which Transformers doesn't know.{remote}")
        settings, source = self._quantisation(values, path)
        if settings:
            values["quantization_config"] = settings
        try:
            config, unused = transformers.CONFIG_MAPPING[kind].from_dict(values, return_unused_kwargs=True, **overrides)
        except (ValueError, TypeError, KeyError, AttributeError, ArithmeticError, StrictDataclassError) as error:
            raise MmaError(f"Transformers can't read {path}: {' '.join(str(error).split())}") from error
        config.name_or_path = self.name
        return config, source, unused

    def _quantisation(self, values: dict[str, Any], path: Path) -> tuple[dict[str, Any], Path]:
        """Takes the settings out of a config's values. A file beside the config supplies those that it lacks."""
        owners = [owner for owner in (values, values.get("text_config")) if isinstance(owner, dict)]
        found = [owner.pop(key, None) for owner in owners for key in ("quantization_config", "compression_config")]
        settings: Any = next(filter(None, found), {})
        if not isinstance(settings, dict):
            raise MmaError(f"{path}: quantization_config must be an object, not {settings!r}.")
        for filename, method in _SIDE_FILES.items():
            is_for_it = not settings or str(settings.get("quant_method") or method).lower() == method
            if is_for_it and (side := self.find(filename)):
                beside = {"quant_method": method} | read_object(side)
                ours, theirs = (
                    str(part.get("checkpoint_format") or part.get("format") or "").lower()
                    for part in (settings, beside)
                )
                if ours and theirs and ours != theirs:
                    raise MmaError(f"{path} has the checkpoint_format {ours!r}, but {side} has {theirs!r}.")
                given = {key: value for key, value in settings.items() if value not in (None, "") or key not in beside}
                return beside | given, path if settings else side
        return settings, path

    def shards(self, variant: str | None = None) -> tuple[Path, dict[Path, list[str]]]:
        """Returns the file that lists the tensors, and each file that holds some, with the names that it must have."""
        suffix = f".{variant}" if variant else ""
        if single := self.find(f"model{suffix}.safetensors"):
            return single, {single: []}
        if index := self.find(f"model.safetensors.index{suffix}.json"):
            return index, self._indexed(index)
        # AutoGPTQ names its one file after its settings, as in gptq_model-4bit-128g.safetensors.
        side = self.find("quantize_config.json")
        values = read_object(side) if side else {}
        usual = f"gptq_model-{values.get('bits')}bit-{values.get('group_size')}g"
        if side and (single := self._listed(f"{values.get('model_file_base_name') or usual}.safetensors", side)):
            return single, {single: []}
        if self.is_local and not variant and len(files := self._weight_files()) == 1:
            return files[0], {files[0]: []}
        raise MmaError(
            f"{self.name} has neither model{suffix}.safetensors nor model.safetensors.index{suffix}.json. "
            "A pickle, such as pytorch_model.bin, is never opened, since it can run code."
        )

    def _weight_files(self) -> list[Path]:
        """Returns a local folder's safetensors files, but for hidden ones and an adapter's."""
        paths = Path(self.name, self.options.get("subfolder", "")).iterdir()
        files = (path for path in paths if path.suffix.lower() == ".safetensors" and path.is_file())
        return [path for path in files if not path.name.startswith((".", "adapter_model"))]

    def _indexed(self, index: Path) -> dict[Path, list[str]]:
        weight_map = read_object(index).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise MmaError(f"{index} has no weight_map from the names of tensors to the names of files.")
        shards = {}
        for filename in sorted(set(weight_map.values())):
            if not (path := self._listed(filename, index)):
                raise MmaError(f"{index} lists {filename}, which is missing.")
            shards[path] = [name for name, holder in weight_map.items() if holder == filename]
        return shards

    def _listed(self, filename: str, source: Path) -> Path | None:
        """Finds a file whose name comes from the checkpoint itself."""
        path = PurePosixPath(filename)
        if path.is_absolute() or ".." in path.parts or "\\" in filename or "\0" in filename:
            raise MmaError(f"{source} lists {filename!r}, which is outside its folder.")
        if path.suffix.lower() != ".safetensors":
            raise MmaError(f"{source} lists {filename!r}, which is not a safetensors file.")
        return self.find(filename, required=True)


class Tensors(Mapping[str, tuple[int, ...]]):
    """The shapes of a checkpoint's tensors, by name. A tensor is read only when it is asked for."""

    def __init__(self, folder: Folder, variant: str | None = None) -> None:
        from safetensors import SafetensorError, safe_open

        self.listing, shards = folder.shards(variant)
        self._files: dict[str, tuple[Path, Any]] = {}
        for path, promised in shards.items():
            try:
                file = safe_open(path, "pt", backend="pread")  # a mapped file would stay in memory beside our copy
            except (SafetensorError, OSError) as error:
                raise MmaError(f"{path} is not a whole safetensors file: {error}") from error
            held = set(file.keys())
            if missing := [name for name in promised if name not in held]:
                raise MmaError(f"{path} has no tensor {missing[0]}, though {self.listing.name} says that it has.")
            self._files = (
                dict.fromkeys(sorted(held), (path, file)) | self._files | dict.fromkeys(promised, (path, file))
            )

    def __getitem__(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[name][1].get_slice(name).get_shape())

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def dtype(self, name: str) -> torch.dtype:
        code = self._files[name][1].get_slice(name).get_dtype()
        if code not in _DTYPES:
            raise self.error(name, f"has the type {code}, which we don't read")
        return _DTYPES[code]

    def empty(self, name: str) -> Tensor:
        return torch.empty(self[name], dtype=self.dtype(name), device="meta")

    def read(self, name: str) -> Tensor:
        return self._files[name][1].get_tensor(name)

    def error(self, name: str, cause: str) -> MmaError:
        """Makes an error about a tensor, which names the file that holds it or else the one that should list it."""
        return MmaError(f"{self._files[name][0] if name in self._files else self.listing}: {name} {cause}.")


def require_transformers() -> None:
    if not find_spec("transformers"):
        raise MmaError("This needs Transformers. Run `pip install 'torch-mma-backend[models]'`.")


def require_recent_libraries() -> None:
    require_transformers()
    from packaging.version import Version

    for name, oldest in _OLDEST.items():
        if Version(found := import_module(name).__version__).release < Version(oldest).release:
            raise MmaError(
                f"load_quantised needs {name} {oldest} or later, and this is {found}. Run `pip install -U {name}`."
            )


def read_object(path: Path) -> dict[str, Any]:
    try:
        values = read_json(path, "The file", object_hook=_decoded)
    except (OSError, ValueError, RecursionError) as error:
        raise MmaError(f"{path} can't be read as JSON: {error}") from error
    if not isinstance(values, dict):
        raise MmaError(f"{path} must hold a JSON object.")
    return values


def _decoded(values: dict[str, Any]) -> Any:
    """Reads Transformers' spelling of an infinity, and drops the name of any kernel that it would fetch and run."""
    if values.keys() == {"__float__"}:
        return float(str(values["__float__"]))
    return {key: value for key, value in values.items() if not ("_implementation" in key and "/" in str(value))}


def read_config(name: str | os.PathLike[str]) -> Any:
    """Returns a model's config. If the model is quantised, `quantization_config` has all that the folder says of it."""
    return Folder(name).config()[0]


def model_class(config: Any) -> Any:
    """Returns the class of Transformers that the config names, or else the usual one for its type."""
    import transformers

    for name in config.architectures or ():
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            return kind
    is_decoder = not config.is_encoder_decoder and type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_decoder and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if type(config) in transformers.MODEL_MAPPING:
        return transformers.MODEL_MAPPING[type(config)]
    raise MmaError(f"Transformers has no model for the config of {config.name_or_path}.")


def why_not_loaded(name: str, error: BaseException) -> str:
    """Words the cause in one line. Transformers takes a paragraph, but the Hub's own error is behind that."""
    from huggingface_hub import errors

    causes = [error]
    while (cause := causes[-1].__cause__) is not None:
        causes.append(cause)
    if any(isinstance(cause, errors.GatedRepoError) for cause in causes):
        return f"{name} is gated. Ask for access on its page on the Hugging Face Hub, then run `hf auth login`."
    if any(isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError) for cause in causes):
        return (
            f"{name!r} is neither a folder nor a model on the Hugging Face Hub. For a private one, run `hf auth login`."
        )
    if any(isinstance(cause, errors.LocalEntryNotFoundError) for cause in causes):
        return f"{name!r} is neither a folder nor a downloaded model, and the Hugging Face Hub didn't provide it."
    first = str(error).strip().partition("\n")[0]
    return f"Transformers can't load {name!r}: {first}"
