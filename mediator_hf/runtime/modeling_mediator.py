"""A stock causal language model, steered for each prompt by the experts that a router picks."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, GenerationMixin, PreTrainedModel

from .call_inputs import cache_in, prompt_mask, stamp, unpadded
from .configuration_mediator import MediatorConfig
from .early_exit import allow_exit, states_after
from .errors import MediatorError, OptionError, RepositoryError, RouteError
from .experts import Experts
from .repository import CARD, COMPANIONS, Origin, check_loaded
from .router import Router
from .router_gaussian import GaussianRouter
from .router_mlp import MlpRouter
from .routes import Route, RouteRequest, resolve_route
from .steered_modules import install_steering
from .steering import Steering, steered_by
from .stopping import stopping_arguments

# Importing a router registers it, and makes transformers ship its file.
ROUTERS = (GaussianRouter, MlpRouter)

# Offloading moves the shared weights in and out around each module, so threads must take turns.
OFFLOAD_LOCK = threading.RLock()


class MediatorForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = MediatorConfig
    base_model_prefix = "backbone"
    _no_split_modules: ClassVar[list[str]] = ["Experts", "GaussianRouter", "MlpRouter"]
    # The backbone checks these for itself.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: MediatorConfig) -> None:
        config.check_layout()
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
        self.experts = Experts(config, self.backbone)
        install_steering(self.backbone, config)
        self.router: Router | None = None
        if config.router is not None:
            self.router = Router.kinds[config.router["kind"]](config.router, config.hidden_size)
            # In a tuple, so that torch does not register the layer a second time.
            self.router_exit = (allow_exit(self.backbone, config.router["layers"]),)
        self.origin: Origin | None = None
        self.post_init()

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True

    def _init_weights(self, module: torch.nn.Module) -> None:
        """Everything outside the backbone is loaded, or loading fails."""

    @property
    def generation_config(self) -> GenerationConfig:
        return self.backbone.generation_config

    @generation_config.setter
    def generation_config(self, value: GenerationConfig) -> None:
        # PreTrainedModel sets a default before the backbone, which makes its own, exists.
        if "backbone" in self._modules:
            self.backbone.generation_config = value

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.backbone.get_input_embeddings()

    def get_output_embeddings(self) -> torch.nn.Module:
        return self.backbone.get_output_embeddings()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        raise OptionError("A merged model's vocabulary is fixed. Resize an expert and merge again.")

    @contextmanager
    def _running(self, route: Route | None) -> Iterator[None]:
        """Run the backbone on a route, or as the plain centre."""
        places = set(getattr(self, "hf_device_map", {}).values())
        offloaded = "disk" in places or ("cpu" in places and len(places) > 1)
        steering = route and Steering(self.config, self.experts, route.weights, self.dtype)
        with OFFLOAD_LOCK if offloaded else nullcontext(), steered_by(steering):
            yield

    @torch.no_grad()
    def route(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Route:
        """Choose the experts for each row of prompts."""
        config, router = self.config, self.router
        config.check_settings()
        if router is None:
            raise RouteError(
                "This model was merged without prompts, so it has no router. Pass route= with one "
                f"of: {', '.join(config.expert_names)}."
            )
        fallback = resolve_route(config.fallback, config.expert_names, 1).weights[0]
        prompts = unpadded(input_ids, attention_mask)
        weights = fallback.repeat(len(prompts), 1)
        probabilities = weights.clone()
        # One row at a time, so that neither padding nor neighbours can move a route.
        for row, prompt in enumerate(prompts):
            if tokens := router.tokens(prompt):
                ids = torch.tensor([tokens], device=self._input_device(input_ids))
                with self._running(None):
                    states = states_after(self.backbone, self.router_exit[0], ids)
                weights[row], probabilities[row] = router.decide(
                    router.pool(states[0])[None], fallback, config.top_k, config.temperature
                )
        return Route(list(config.expert_names), weights, probabilities)

    def _input_device(self, input_ids: Tensor) -> torch.device:
        return input_ids.device if self.device.type == "meta" else self.device

    def _choose_route(
        self,
        request: RouteRequest | None,
        inputs: Tensor,
        attention_mask: Any,
        cache: Any,
        labels: Tensor | None = None,
    ) -> Route:
        """The caller's route; else the one that filled the cache; else the router's."""
        if inputs.numel() == 0:
            raise RouteError(
                "The prompt is empty. Give at least one token, such as the start token."
            )
        if request is not None:
            return resolve_route(request, self.config.expert_names, len(inputs))
        # A stamp outlives reset(), so it counts only on a cache that holds something.
        if cache is not None and cache.get_seq_length() > 0:
            if not hasattr(cache, "mediator_route"):
                raise RouteError("This cache was not filled by a Mediator model. Pass route=.")
            return cache.mediator_route
        if inputs.is_floating_point():
            raise RouteError("inputs_embeds cannot be routed. Pass route=.")
        if labels is not None:
            attention_mask = prompt_mask(inputs, attention_mask, labels)
        return self.route(inputs, attention_mask)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        route: RouteRequest | None = None,
        **kwargs: Any,
    ) -> Any:
        """The stock forward pass on `route`. With `labels`, only the masked prompt is routed on."""
        inputs = inputs_embeds if input_ids is None else input_ids
        if inputs is None:
            raise RouteError("Pass input_ids, or inputs_embeds with route=.")
        chosen = self._choose_route(route, inputs, attention_mask, cache_in(kwargs), labels)
        return_dict = kwargs.pop("return_dict", None)
        # Not every backbone takes every one of these.
        given = {"position_ids": position_ids, "inputs_embeds": inputs_embeds, "labels": labels}
        kwargs |= {name: value for name, value in given.items() if value is not None}
        if isinstance(logits_to_keep, Tensor) or logits_to_keep:
            kwargs["logits_to_keep"] = logits_to_keep
        with self._running(chosen):
            output = self.backbone(
                input_ids=input_ids, attention_mask=attention_mask, return_dict=True, **kwargs
            )
        if labels is not None and any(self.config.unknown_tokens):
            # The backbone's loss saw tokens that have since been hidden.
            output.loss = self.backbone.loss_function(output.logits, labels, self.config.vocab_size)
        stamp(cache_in(output), chosen)
        return output.to_tuple() if return_dict is False else output

    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *,
        route: RouteRequest | None = None,
        **kwargs: Any,
    ) -> Any:
        """Route once, then run the backbone's own generate()."""
        if kwargs.get("cache_implementation") == "paged":
            self.init_continuous_batching()
        given = (inputs, kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
        prompts = next((value for value in given if value is not None), None)
        if prompts is None:
            # Generation from the start token alone.
            prompts, route = torch.zeros(1, 1), self.config.fallback if route is None else route
        chosen = self._choose_route(route, prompts, kwargs.get("attention_mask"), cache_in(kwargs))
        kwargs["generation_config"] = generation_config
        # Compiled graphs cannot see the steering.
        settings = {"disable_compile": True} | self._stopping(chosen, prompts, kwargs)
        if generation_config is not None:
            kwargs["generation_config"] = copy.deepcopy(generation_config)
            # None in a config means "the model's default", so that one stays an argument.
            plain = {key: value for key, value in settings.items() if value is not None}
            unused = kwargs["generation_config"].update(**plain)
            settings = unused | dict.fromkeys(settings.keys() - plain.keys())
        with self._running(chosen):
            output = self.backbone.generate(inputs, **kwargs | settings)
        stamp(cache_in(kwargs if isinstance(output, Tensor) else output), chosen)
        return output

    def _stopping(self, route: Route, prompts: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Each row ends where its leading expert would, unless the caller chose the end tokens."""
        wanted = getattr(kwargs["generation_config"], "eos_token_id", None)
        wanted = self.generation_config.eos_token_id if wanted is None else wanted
        ends = self.config.end_tokens
        if "eos_token_id" in kwargs or wanted is None or not all(ends):
            return {}
        if set(torch.as_tensor(wanted).flatten().tolist()) != set().union(*ends):
            return {}
        row_ends = [list(ends[expert]) for expert in route.weights.argmax(-1).tolist()]
        length = 0 if prompts.ndim == 3 else prompts.shape[1]
        return stopping_arguments(row_ends, self.generation_config, kwargs, length)

    def prepare_inputs_for_generation(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return self.backbone.prepare_inputs_for_generation(*args, **kwargs)

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        raise OptionError(
            "Continuous batching packs all prompts in one row, which cannot be routed."
        )

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """As usual, except that a missing or damaged tensor is an error."""
        if kwargs.get("offload_buffers"):
            raise OptionError(
                "offload_buffers=True would put the deltas out of reach. Leave it out."
            )
        origin = Origin(pretrained_model_name_or_path, kwargs)
        wants_info = kwargs.get("output_loading_info")
        kwargs |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        try:
            model, info = super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        except MediatorError:
            raise
        except OSError as error:
            raise RepositoryError(str(error)) from error
        except Exception as error:
            if (shard := origin.unreadable_shard()) is None:
                raise
            raise RepositoryError(f"{shard} is truncated or damaged: {error}") from error
        if kwargs.get("generation_config") is None and not origin.find("generation_config.json"):
            raise RepositoryError("The repository is damaged: generation_config.json is missing.")
        check_loaded(model, info)
        model.origin = origin
        if model.config.deltas_on_host:
            model.experts.cpu()
        return (model, info) if wants_info else model

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """Save a whole repository: the tokenizer, card and recipe come along."""
        push_to_hub = kwargs.get("push_to_hub")
        if self.origin is not None and not push_to_hub and not Path(save_directory).is_file():
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            self.origin.copy(COMPANIONS, Path(save_directory))
        super().save_pretrained(save_directory, *args, **kwargs)

    def _upload_modified_files(self, working_dir: Any, *args: Any, **kwargs: Any) -> Any:
        # transformers has just written a blank card over ours.
        if self.origin is not None:
            missing = [name for name in COMPANIONS if not Path(working_dir, name).exists()]
            self.origin.copy([CARD, *missing], Path(working_dir))
        return super()._upload_modified_files(working_dir, *args, **kwargs)


MediatorConfig.register_for_auto_class()
MediatorForCausalLM.register_for_auto_class("AutoModelForCausalLM")
