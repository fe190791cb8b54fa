"""Makes the Auto classes load merged repositories with this package's code."""

from transformers import AutoConfig, AutoModelForCausalLM

from mediator_hf.runtime.configuration_mediator import MediatorConfig
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM

AutoConfig.register(MediatorConfig.model_type, MediatorConfig, exist_ok=True)
AutoModelForCausalLM.register(MediatorConfig, MediatorForCausalLM, exist_ok=True)

__all__ = ["MediatorConfig", "MediatorForCausalLM"]
