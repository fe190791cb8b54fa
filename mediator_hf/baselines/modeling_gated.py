"""Wrap a stock model and replace its MLPs. This file ships with btx and wemoe repositories."""

from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from packaging.version import Version
from safetensors import safe_open
from torch import Tensor, nn

# This file ships without the runtime, so it checks the version and the shards for itself.
OLDEST_TRANSFORMERS = "5.17"
if Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release:
    raise ImportError(
        f"This model needs transformers {OLDEST_TRANSFORMERS} or later, but "
        f"{transformers.__version__} is installed. Run `pip install -U transformers`."
    )

from transformers import (  # noqa: E402
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    GenerationMixin,
    PreTrainedConfig,
    PreTrainedModel,
)


def shard_id(file: str) -> str | None:
    """Return the id in a shard's header, or None if it has none."""
    if not file.endswith(".safetensors"):
        return None
    with safe_open(file, "pt") as shard:
        return (shard.metadata() or {}).get("shard_id")


class GatedConfig(PreTrainedConfig):
    """The config of a gated model.

    Attributes:
        text_config: The stock model's config.
        expert_names: The experts, in the order of each gate's outputs.
        mlps: The names of the modules to replace in the stock model.
        shard_ids: The ids of the shards that were written with this config.
    """

    sub_configs: ClassVar[dict[str, Any]] = {"text_config": AutoConfig}
    has_no_defaults_at_init = True

    text_config: Any = None
    expert_names: Any = ()
    mlps: Any = ()
    shard_ids: Any = None

    def __post_init__(self, **kwargs: Any) -> None:
        if isinstance(self.text_config, dict):
            self.text_config = CONFIG_MAPPING[self.text_config["model_type"]](**self.text_config)
        super().__post_init__(**kwargs)


class GatedModel(PreTrainedModel, GenerationMixin):
    """A stock model, `backbone`, whose MLPs a subclass replaces through `gated`."""

    base_model_prefix = "backbone"
    # The backbone checks these for itself.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: GatedConfig) -> None:
        requested = config.text_config._attn_implementation
        super().__init__(config)
        config.text_config._attn_implementation = requested
        self.backbone = AutoModelForCausalLM.from_config(
            config.text_config, dtype=torch.get_default_dtype()
        )
        for name in config.mlps:
            self.backbone.set_submodule(name, self.gated(self.backbone.get_submodule(name)))
        self.post_init()

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Refuse the shards of another merge, which would have the same names and shapes."""
        found = {file: shard_id(str(file)) for file in checkpoint_files or ()}
        # An earlier release's shards have no ids, and nor have those of save_pretrained.
        if any(found.values()):
            for file, identifier in found.items():
                if identifier not in (model.config.shard_ids or [None]):
                    raise OSError(f"{Path(file).name} and config.json are from different merges.")
        given = model, state_dict, checkpoint_files
        return PreTrainedModel._load_pretrained_model(*given, *args, **kwargs)

    def gated(self, mlp: nn.Module) -> nn.Module:
        """Return the module that takes the place of `mlp`. Its gate must be called `gate`."""
        raise NotImplementedError

    @property
    def generation_config(self) -> GenerationConfig:
        return self.backbone.generation_config

    @generation_config.setter
    def generation_config(self, value: GenerationConfig) -> None:
        # PreTrainedModel sets a default before the backbone, which makes its own, exists.
        if "backbone" in self._modules:
            self.backbone.generation_config = value

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.backbone.get_output_embeddings()

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.backbone.prepare_inputs_for_generation(*args, **kwargs)

    def forward(self, input_ids: Tensor, logits_to_keep: int = 0, **kwargs: Any) -> Any:
        return self.backbone(input_ids=input_ids, logits_to_keep=logits_to_keep, **kwargs)

    def generate(self, inputs: Tensor | None = None, **kwargs: Any) -> Any:
        return self.backbone.generate(inputs, **kwargs)
