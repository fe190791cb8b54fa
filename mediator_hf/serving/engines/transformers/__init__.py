"""Run the merge in this process, with transformers.

`engine` takes each request. It goes to the `batcher`, whose thread steps a `paged` batch and picks
tokens with a `sampler`, or else to `solo`, which calls generate(). `loader` makes an engine for
each version.
"""
