"""Adding an expert to a merged model, and removing one, without touching the others."""

from mediator_hf.prompts.source import PromptLayout

# The options of a merge that `add` passes on. They are here for the command, which must not wait
# for torch.
ADD_OPTIONS = (
    *PromptLayout.model_fields,
    "calibration_tokens",
    "max_prompts",
    "seed",
    "device",
    "allow_distant",
    "trust_remote_code",
)
