"""Run routes on vLLM with no server. tests/engines calls this in a process that it keeps."""

from vllm_deltas import InProcess


def answers(export, ids, routes, **options):
    """Return two rounds of four greedy tokens a route, with the likeliest ones' scores."""
    sizes = {"max_model_len": 256, "max_num_batched_tokens": 64, "max_loras": 3}
    usual = {"dtype": "float32", "enforce_eager": True, "enable_prefix_caching": True}
    engine = InProcess(export, **sizes | usual | options)
    try:
        return [engine.run([ids] * len(routes), routes, max_tokens=4, logprobs=5) for _ in range(2)]
    finally:
        engine.llm.llm_engine.engine_core.shutdown()
        engine.store.close()
