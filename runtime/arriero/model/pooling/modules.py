"""The files in which sentence-transformers describes a model, in its old and its new layout."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import AliasChoices, Field, PositiveInt

from arriero.errors import ModelError, Setting
from arriero.model.pooling.config import PoolingMode
from arriero.model.sources.base import MODULE_FOLDER, ModelFiles, read_json, read_text

MODULES = "modules.json"

_MODEL_SETTINGS = "config_sentence_transformers.json"
_TRANSFORMER_SETTINGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
_OLD_MODE_KEYS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Literal["identity", "tanh"]] = {"Identity": "identity", "Tanh": "tanh"}
_POOLED = "sentence_embedding"
# Options for transformers that change the speed or the rounding, and not the result.
_HARMLESS_OPTIONS = {
    *("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_cache"),
    *("model_max_length", "padding_side"),
}

_T = TypeVar("_T")


def _renamed(new: str, old: str) -> Any:
    return Field({}, validation_alias=AliasChoices(old, new))


class TransformerSettings(pydantic.BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, dict[str, Any]] = {}
    model_options: dict[str, Any] = _renamed("model_kwargs", "model_args")
    config_options: dict[str, Any] = _renamed("config_kwargs", "config_args")
    tokenizer_options: dict[str, Any] = _renamed("processor_kwargs", "tokenizer_args")
    processing_kwargs: dict[str, Any] | None = None
    tokenizer_name_or_path: str | None = None
    query_expansion: Any = None


class ModelSettings(pydantic.BaseModel):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None


class _Entry(pydantic.BaseModel):
    type: str
    path: str = ""


class _Pooling(pydantic.BaseModel):
    pooling_mode: Annotated[
        tuple[PoolingMode, ...],
        pydantic.BeforeValidator(lambda mode: [mode] if isinstance(mode, str) else mode),
    ] = ()
    include_prompt: bool = True


class _Dense(pydantic.BaseModel):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    module_input_name: str = _POOLED
    use_residual: bool = False


@dataclass(frozen=True)
class DenseModule:
    file: str
    inputs: int
    outputs: int
    bias: bool
    activation: Literal["identity", "tanh"]


@dataclass
class Pipeline:
    """What follows the transformer. With no `modes`, the transformer's own classifier does."""

    modes: tuple[PoolingMode, ...] = ()
    include_prompt: bool = True
    dense: list[DenseModule] = field(default_factory=list)
    normalize: bool = False


class GenerativeRerankerError(ModelError):
    def __init__(self, model: str) -> None:
        super().__init__(
            f"{model} reranks by generating yes or no, which is not supported; use a cross-encoder "
            "with one label, or set ",
            Setting("task", "generate"),
            " and read the answer's logprobs.",
        )


class Modules:
    """A model without modules.json has the default settings, as in sentence-transformers."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self.listed = MODULES in files.names
        names = [name for name in _TRANSFORMER_SETTINGS if name in files.names and self.listed]
        self._transformer_file = next(iter(names), _TRANSFORMER_SETTINGS[0])
        self.transformer, self.model = TransformerSettings(), ModelSettings()
        if self.listed:
            self.transformer = self._read(TransformerSettings, self._transformer_file)
            self.model = self._read(ModelSettings, _MODEL_SETTINGS)

    def file_names(self) -> list[str]:
        """Every file that this class, or a Dense module's reader, may need."""
        inner = (
            name
            for name in sorted(self._files.names)
            if MODULE_FOLDER.fullmatch(name.rpartition("/")[0])
            and name.endswith(("/config.json", "/model.safetensors"))
        )
        outer = (MODULES, _MODEL_SETTINGS, self._transformer_file)
        return [name for name in (*outer, *inner) if self.listed and name in self._files.names]

    def pipeline(self) -> Pipeline:
        """Raises ModelError for whatever would change the result and is not implemented."""
        self._check_transformer()
        pipeline = Pipeline()
        before: str | None = None
        for entry in self._entries():
            package, _, kind = entry.type.rpartition(".")
            if package.partition(".")[0] != "sentence_transformers":
                raise self._unsupported(f"the module {entry.type[:100]}", MODULES)
            match before, kind:
                case _, "Dropout":
                    continue
                case None, "Transformer" if entry.path in ("", "."):
                    pass
                case "Transformer", "Pooling":
                    pipeline.modes, pipeline.include_prompt = self._pooling(entry.path)
                case "Pooling" | "Dense", "Dense":
                    pipeline.dense.append(self._dense(entry.path))
                case "Pooling" | "Dense", "Normalize":
                    settings = read_json(self._files, f"{entry.path}/config.json")
                    pipeline.normalize = settings.get("module_input_name", _POOLED) == _POOLED
                    if not pipeline.normalize:
                        raise self._unsupported("a Normalize module for tokens", MODULES)
                case _:
                    place = f"after {before}" if before else f"in the folder {entry.path[:60]!r}"
                    raise self._unsupported(f"the module {kind[:60]} {place}", MODULES)
            before = kind
        if not pipeline.modes and self.transformer.transformer_task != "sequence-classification":
            raise self._unsupported("no Pooling module", MODULES)
        return pipeline

    def _check_transformer(self) -> None:
        settings, file = self.transformer, self._transformer_file
        if settings.transformer_task in ("text-generation", "any-to-any"):
            raise GenerativeRerankerError(self._files.label)
        if self.model.model_type not in ("SentenceTransformer", "CrossEncoder"):
            raise self._unsupported(f"the type {self.model.model_type[:60]}", _MODEL_SETTINGS)
        if settings.transformer_task not in ("feature-extraction", "sequence-classification"):
            raise self._unsupported(f"the task {settings.transformer_task[:60]}", file)
        if "message" in settings.modality_config:
            raise self._unsupported("inputs that pass through a chat template", file)
        output = settings.modality_config.get("text", {}).get("method_output_name", "logits")
        if output not in ("last_hidden_state", "logits"):
            raise self._unsupported(f"the output {output!r:.60}", file)
        options = settings.model_options | settings.config_options | settings.tokenizer_options
        named = ("processing_kwargs", "tokenizer_name_or_path", "query_expansion")
        for name in (*sorted(options.keys() - _HARMLESS_OPTIONS), *named):
            if name in options or getattr(settings, name):
                raise self._unsupported(f"the option {name[:60]}", file)

    def _entries(self) -> list[_Entry]:
        try:
            return pydantic.TypeAdapter(list[_Entry]).validate_json(read_text(self._files, MODULES))
        except pydantic.ValidationError as error:
            raise ModelError(
                f"{MODULES} in {self._files.label} is not a JSON list of modules; replace it."
            ) from error

    def _pooling(self, folder: str) -> tuple[tuple[PoolingMode, ...], bool]:
        name = self._required(f"{folder}/config.json")
        settings, raw = self._read(_Pooling, name), read_json(self._files, name)
        old = tuple(mode for key, mode in _OLD_MODE_KEYS.items() if raw.get(key))
        return settings.pooling_mode or old or ("mean",), settings.include_prompt

    def _dense(self, folder: str) -> DenseModule:
        name = self._required(f"{folder}/config.json")
        dense = self._read(_Dense, name)
        package, _, activation = dense.activation_function.rpartition(".")
        if activation not in _ACTIVATIONS or not package.startswith("torch."):
            raise self._unsupported(f"the activation {dense.activation_function[:100]}", name)
        if dense.use_residual or dense.module_input_name != _POOLED:
            option = "use_residual" if dense.use_residual else "module_input_name"
            raise self._unsupported(f"the option {option}", name)
        weights = self._required(f"{folder}/model.safetensors")
        sizes = dense.in_features, dense.out_features
        return DenseModule(weights, *sizes, dense.bias, _ACTIVATIONS[activation])

    def _required(self, name: str) -> str:
        if name not in self._files.names:
            raise ModelError(
                f"{self._files.label} lacks {name[:100]}, which {MODULES} calls for; copy the "
                "model with its subfolders, or save it again with sentence-transformers."
            )
        return name

    def _read(self, shape: type[_T], name: str) -> _T:
        try:
            return pydantic.TypeAdapter(shape).validate_python(read_json(self._files, name))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise ModelError(
                f"{first['loc'][0]} in {name} is wrong ({first['msg'].lower()}); fix the file."
            ) from error

    def _unsupported(self, what: str, file: str) -> ModelError:
        return ModelError(
            f"{file} in {self._files.label} has {what}, which is not supported; use a model of "
            "a Transformer and a Pooling module, and then only Dense and Normalize ones."
        )
