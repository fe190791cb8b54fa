"""Define the worker that `--worker-cls` names. It is vLLM's own, with routes in place of LoRA.

vLLM's quantisation hook would do for linear layers, but it reaches no norm, and it would take the
place of a real quantisation. Exports name this class by its path, so it must stay where it is.
"""

import pkgutil
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.platforms import current_platform

from mediator_hf.exporting.vllm_manifest import VllmManifest
from mediator_hf.runtime.errors import OptionError

from .manager import RouteManager
from .sites import EmbeddingSite, HeadSite, Site


def _stock_worker() -> Any:
    """Return the class that vLLM would have chosen, which it does only if no flag names one."""
    if current_platform.is_cpu():
        return pkgutil.resolve_name("vllm.v1.worker.cpu_worker.CPUWorker")
    if current_platform.is_cuda_alike():
        return pkgutil.resolve_name("vllm.v1.worker.gpu_worker.Worker")
    raise OptionError("The plugin runs on vLLM's builds for CUDA, ROCm and CPUs only.")


StockWorker: Any = _stock_worker()


def _padded_tokens() -> int | None:
    """Return the tokens that the model is running on, with any padding, if vLLM has said."""
    if not forward_context.is_forward_context_available():
        return None
    descriptor = forward_context.get_forward_context().batch_descriptor
    return None if descriptor is None else descriptor.num_tokens


# On a CPU, the stock worker must be imported before the rest of vLLM.
from vllm import forward_context  # noqa: E402
from vllm.config import CompilationMode  # noqa: E402

from .placement import place  # noqa: E402


class DeltaWorker(StockWorker):
    """vLLM's worker, whose runner gets a RouteManager where it would build its LoRA manager."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        _compile_as_usual(self.vllm_config)
        self.model_runner.load_lora_model = self._with_deltas
        super().load_model(*args, **kwargs)
        if not isinstance(getattr(self.model_runner, "lora_manager", None), RouteManager):
            raise OptionError("vLLM did not ask for the deltas. It needs --enable-lora.")

    @torch.no_grad()
    def _with_deltas(self, model: nn.Module, config: Any, device: torch.device) -> nn.Module:
        manifest = VllmManifest.read(Path(config.model_config.model), "vllm")
        self.capacity = manifest.capacity
        like = torch.empty(0, dtype=config.model_config.dtype, device=device)
        sites = place(model, config.model_config, self.capacity, like)
        _check_options(config, sites)
        tokens = max(
            config.scheduler_config.max_num_batched_tokens,
            config.compilation_config.max_cudagraph_capture_size or 0,
        )
        self.model_runner.lora_manager = RouteManager(
            sites, manifest, config.lora_config.max_loras, tokens, like, _padded_tokens
        )
        # vLLM keeps compiled graphs on disk by a hash of its config, and a graph has the sites.
        described = self.capacity.model_dump_json() + repr([site.number for site in sites])
        config.additional_config["mediator"] = sha256(described.encode()).hexdigest()
        return model

    def delta_capacity(self) -> str:
        """Tell the API server what this worker has made room for."""
        return self.capacity.model_dump_json()


def _compile_as_usual(config: Any) -> None:
    """Let vLLM compile the model on a CPU, where it turns that off for its own LoRA layers.

    It has by then left its small operations to the compiler, so they would run slowest of all.
    """
    compilation = config.compilation_config
    was_to_compile = "none" in compilation.custom_ops and not config.model_config.enforce_eager
    if current_platform.is_cpu() and was_to_compile:
        compilation.mode = CompilationMode.DYNAMO_TRACE_ONCE


def _check_options(config: Any, sites: list[Site]) -> None:
    """Refuse the options under which a module would see other tokens than those of the step."""
    parallel, is_moe = config.parallel_config, config.model_config.is_moe
    changes_ends = any(isinstance(site, EmbeddingSite | HeadSite) for site in sites)
    faults = {
        "dual batch overlap": parallel.use_ubatching,
        "sequence parallelism in a mixture of experts": parallel.use_sequence_parallel_moe,
        # Newer versions of vLLM then want every adapter loaded beforehand, in every worker.
        "data parallelism in a mixture of experts": is_moe and parallel.data_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        # It multiplies by some weights itself, but only while it decodes, so a probe would pass.
        "latent attention, which VLLM_MLA_DISABLE=1 turns off": config.model_config.use_mla,
        # A drafter shares the embedding and the head.
        "speculative decoding": changes_ends and config.speculative_config is not None,
        "batch-sharded sampling": changes_ends and parallel.enable_batch_sharded_sampling,
    }
    if sites and (found := [name for name, is_on in faults.items() if is_on]):
        raise OptionError(f"These deltas cannot be applied under {found[0]}.")
