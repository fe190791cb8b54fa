"""Make the Auto classes load btx and wemoe repositories with this package's code."""

from transformers import AutoConfig, AutoModelForCausalLM

from .modeling_btx import BtxForCausalLM
from .modeling_wemoe import WemoeForCausalLM

for _model in (BtxForCausalLM, WemoeForCausalLM):
    AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    AutoModelForCausalLM.register(_model.config_class, _model, exist_ok=True)
