from mediator_hf.registration import MediatorConfig, MediatorForCausalLM  # noqa: F401
