from mediator_hf.runtime.checksums import CHECKSUMS, read_checksums  # noqa: F401
