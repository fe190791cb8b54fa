"""Serves a trainer that replaces forward() to run the decoder and the head apart, as TRL's do."""

from types import FrameType
from typing import Any

from .errors import OptionError
from .scoring import ForwardCall


def is_replaced_forward(frame: FrameType | None, model: Any) -> bool:
    """Such a trainer has no hook. It just calls `base_model` from a forward of its own."""
    if frame is None or not frame.f_code.co_name.endswith("forward"):
        return False
    return frame.f_locals.get("self") is model


def run_decoder(
    model: Any, input_ids: Any = None, attention_mask: Any = None, **kwargs: Any
) -> Any:
    """Return an output whose `last_hidden_state` has been routed as in forward()."""
    if any(site.is_head for site in model.sites.values()) or any(model.config.unknown_tokens):
        raise OptionError(
            "This trainer multiplies by the centre's output head itself, as TRL's do, so the "
            "experts' changes to the head would be lost. Use transformers' Trainer, or train the "
            "output of `mediator export --expert NAME`."
        )
    route = kwargs.pop("route", None)
    kwargs.pop("return_dict", None)
    kwargs |= {"input_ids": input_ids, "attention_mask": attention_mask}
    kwargs |= {"output_hidden_states": True, "logits_to_keep": 1}
    arguments = {name: value for name, value in kwargs.items() if value is not None}
    output = ForwardCall(model, arguments).run(route)
    output.last_hidden_state = output.hidden_states[-1]
    return output
