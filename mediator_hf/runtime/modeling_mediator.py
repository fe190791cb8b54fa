"""The merged model is a stock causal language model, plus the deltas that a router picks."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, GenerationMixin

from .adapter_merging import watch_merges
from .configuration_mediator import MediatorConfig
from .conversations import ConversationReader, Prompt
from .errors import OptionError, RouteError
from .generation import GenerateCall
from .inputs import find_packing, unpadded
from .loading import reading_config
from .route_context import RouteContext, routed_by
from .routed_modules import check_reached, find_sites, install_hooks, install_routing, start_call
from .routers import Router, build_router
from .routes import Route, RouteRequest, with_mixes
from .saving import SavedAsRepository
from .scoring import ForwardCall
from .wording import LISTED_NAMES, some
from .wrappers import check_prompt_learning

# Offloading moves the shared weights in and out around each module, so threads must take turns.
OFFLOAD_LOCK = threading.RLock()


class MediatorForCausalLM(SavedAsRepository, GenerationMixin):
    """A stock `backbone` that holds the centre, the `experts`' deltas, and a `router`.

    No call changes a weight. Each puts its route into a context variable, which the backbone's
    modules read to add their deltas.
    """

    config_class = MediatorConfig
    base_model_prefix = "backbone"
    # PEFT renames the keys of an adapter of the base by this.
    _checkpoint_conversion_mapping: ClassVar[dict[str, str]] = {r"^(?!backbone\.)": "backbone."}
    # The backbone checks these for itself.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: MediatorConfig) -> None:
        config.check_settings()
        requested = config.text_config._attn_implementation
        # transformers would read the router's two settings as sampling's, and warn.
        routing, config.top_k, config.temperature = (config.top_k, config.temperature), 50, 1.0
        super().__init__(config)
        config.top_k, config.temperature = routing
        # Left unset, the backbone picks the best attention that it has, which may not be ours.
        config.text_config._attn_implementation = requested
        self.backbone = AutoModelForCausalLM.from_config(
            config.text_config, dtype=torch.get_default_dtype()
        )
        self.supports_gradient_checkpointing = self.backbone.supports_gradient_checkpointing
        self.experts = self._build_experts()
        with reading_config("tensor_names"):
            self.sites = find_sites(self.backbone, config)
        install_hooks(self.backbone)
        with reading_config("router"):
            self.router = build_router(config, self.backbone)
        self.reader: ConversationReader | None = None
        self.post_init()

    def _install_routing(self) -> None:
        install_routing(self.backbone, self.sites)

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True

    def _init_weights(self, module: torch.nn.Module) -> None:
        """Everything outside the backbone is loaded, or loading fails."""

    def initialize_weights(self) -> None:
        """For remote code, transformers would skip a module that fills its children's buffers."""
        self.backbone.initialize_weights()

    @property
    def generation_config(self) -> GenerationConfig:
        return self.backbone.generation_config

    @generation_config.setter
    def generation_config(self, value: GenerationConfig) -> None:
        # PreTrainedModel sets a default before the backbone, which makes its own, exists.
        if "backbone" in self._modules:
            self.backbone.generation_config = value

    @property
    def base_model(self) -> Any:
        """The backbone, unless the caller needs it routed and without its head.

        TRL's trainers replace forward() by one that calls this. They have no hook, so only the
        caller's frame shows it.
        """
        caller = sys._getframe(1)
        if caller.f_code.co_name.endswith("forward") and caller.f_locals.get("self") is self:
            return self._forward_without_head
        return self.backbone

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.backbone.get_input_embeddings()

    def get_output_embeddings(self) -> torch.nn.Module:
        return self.backbone.get_output_embeddings()

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        """PEFT has no hook for a merge, but it finds the layers to merge through this method."""
        for name, module in super().named_modules(*args, **kwargs):
            watch_merges(self, module)
            yield name, module

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        raise OptionError("A merged model's vocabulary is fixed. Resize an expert and merge again.")

    def set_tokenizer(self, tokenizer: Any) -> None:
        """The model reads its prompts as text. from_pretrained() gives it the repository's."""
        self.reader = ConversationReader(
            tokenizer, [expert.prompt_form for expert in self.config.experts]
        )
        if self.router is not None:
            self.router.set_tokenizer(tokenizer)

    @property
    def _reads_text(self) -> bool:
        """True if the router or a prompt form needs the tokenizer."""
        has_forms = any(expert.prompt_form for expert in self.config.experts)
        return has_forms or (self.router is not None and self.router.reads_text)

    def conversation_reader(self) -> ConversationReader:
        """Return what reads prompts as conversations, and writes them in an expert's form."""
        if self.reader is None and self.config.name_or_path:
            # The model was built from a config, and given its weights by hand.
            self.set_tokenizer(self._load_tokenizer())
        if self.reader is None:
            raise RouteError("This model has no tokenizer to read with. Call set_tokenizer().")
        return self.reader

    @property
    def _offloaded(self) -> bool:
        places = set(getattr(self, "hf_device_map", {}).values())
        return "disk" in places or ("cpu" in places and len(places) > 1)

    def route_context(
        self, route: Route, generating: bool = False, lengths: Sequence[int] | None = None
    ) -> RouteContext:
        """Return a context for running(), inside which the backbone follows `route`.

        For packed rows, `lengths` counts the tokens of each sequence.
        """
        return start_call(self, route, generating, self._offloaded, lengths)

    @contextmanager
    def running(self, context: RouteContext | None) -> Iterator[None]:
        """Let the backbone follow a context's route, or be the plain centre if there is none."""
        with (
            nullcontext() if context is None else self.experts.holding(context),
            OFFLOAD_LOCK if self._offloaded else nullcontext(),
            routed_by(context),
        ):
            yield
        if context is not None:
            check_reached(context, self.backbone, self.sites)

    def route(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Route:
        """Choose the experts for each row of prompts, or for each sequence of packed rows."""
        if packing := find_packing(input_ids, attention_mask, position_ids):
            return self.route(packing.unpacked(input_ids), packing.unpacked(packing.mask))
        return self.route_prompts([Prompt(ids) for ids in unpadded(input_ids, attention_mask)])

    def required_router(self) -> Router:
        if self.router is None:
            raise RouteError(
                "This model was merged without prompts, so it has no router. Pass route= with one "
                f"of: {some(self.config.expert_names, LISTED_NAMES)}."
            )
        return self.router

    def route_prompts(self, prompts: Sequence[Prompt]) -> Route:
        """Return a route with a row for each prompt."""
        device = torch.device("cpu") if self.device.type == "meta" else self.device
        router = self.required_router()
        reader = self.conversation_reader() if router.reads_text else None
        with self.running(None):
            route = router.route(prompts, self.backbone, self.config, reader, device)
        return with_mixes(route, self.config)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        route: RouteRequest | None = None,
        **kwargs: Any,
    ) -> Any:
        """Run the stock forward pass on `route`. Without one, score each answer under the route of
        its own prompt, and each sentence of bare text under that of the text before it."""
        return_dict = kwargs.pop("return_dict", None)
        kwargs |= {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
        kwargs |= {"position_ids": position_ids, "inputs_embeds": inputs_embeds}
        if isinstance(logits_to_keep, Tensor) or logits_to_keep:
            kwargs["logits_to_keep"] = logits_to_keep
        output = ForwardCall(self, kwargs).run(route)
        return output.to_tuple() if return_dict is False else output

    def _forward_without_head(
        self, input_ids: Any = None, attention_mask: Any = None, **kwargs: Any
    ) -> Any:
        """Return an output whose `last_hidden_state` has been routed as in forward()."""
        hides_tokens = any(expert.unknown_tokens for expert in self.config.experts)
        if hides_tokens or any(site.is_head for site in self.sites.values()):
            raise OptionError(
                "This trainer multiplies by the centre's output head itself, as TRL's do, so the "
                "experts' changes to the head would be lost. Use transformers' Trainer, or train "
                "the output of `mediator export --expert NAME`."
            )
        kwargs |= {"output_hidden_states": True, "logits_to_keep": 1, "return_dict": True}
        output = MediatorForCausalLM.forward(self, input_ids, attention_mask, **kwargs)
        output.last_hidden_state = output.hidden_states[-1]
        return output

    def generate(self, *args: Any, route: RouteRequest | None = None, **kwargs: Any) -> Any:
        """Route once, then run the backbone's own generate(), which takes the other arguments."""
        check_prompt_learning(self)
        call = GenerateCall(self, args, kwargs)
        if call.arguments["cache_implementation"] == "paged":
            self.init_continuous_batching()
        return call.run(route)

    def _prepare_generation_config(self, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        """Some versions' pipelines fold their arguments into a copy of the model's config here."""
        config, rest = super()._prepare_generation_config(generation_config, *args, **kwargs)
        if chosen := [name for name in kwargs if name in self.config.shared_sampling]:
            config.chosen_settings = chosen
        return config, rest

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.backbone.prepare_inputs_for_generation(*args, **kwargs)

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        raise OptionError("Continuous batching would mix up the routes here. Use `mediator serve`.")
