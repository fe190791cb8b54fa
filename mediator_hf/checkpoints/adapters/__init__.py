"""Read a LoRA adapter as the full model that PEFT would run."""
