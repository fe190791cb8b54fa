"""A job redacts its prompts once, however often it is copied."""

from dataclasses import replace
from unittest.mock import Mock

from mediator_hf.checkpoints import open_pool
from mediator_hf.devices import CPU
from mediator_hf.job import expert_prompts
from mediator_hf.job.context import Job, routed_experts
from mediator_hf.merging.input_checks import checked_metadata
from mediator_hf.options import load_options


def test_a_changed_copy_shares_the_redacted_prompts(tiny_pool, tmp_path, monkeypatch):
    monkeypatch.setattr(expert_prompts, "redact", redact := Mock(wraps=expert_prompts.redact))
    options = load_options(**vars(tiny_pool("llama")), recipe="lossless")
    pool = open_pool(checked_metadata(options))
    experts = routed_experts(options, pool)
    job = Job.create(options, pool, experts, options.load_prompts(), tmp_path, CPU)
    changed = replace(job, stand_ins={"math": ["What is a prime?"]})
    assert list(changed.experts) == ["math", "code", "qa", "base"] and not job.stand_ins
    assert changed.samples is job.samples and changed.examples is job.examples
    assert redact.call_count == len(options.prompts)
