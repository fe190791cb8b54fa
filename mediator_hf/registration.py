"""Make transformers' Auto classes load merged repositories with this package's code."""

from transformers import AutoConfig, AutoModelForCausalLM

from mediator_hf.repository.model import MediatorConfig, MediatorForCausalLM

AutoConfig.register(MediatorConfig.model_type, MediatorConfig, exist_ok=True)
AutoModelForCausalLM.register(MediatorConfig, MediatorForCausalLM, exist_ok=True)

__all__ = ["MediatorConfig", "MediatorForCausalLM"]
