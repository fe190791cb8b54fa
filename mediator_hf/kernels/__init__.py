"""Take over the seams of the shipped code with faster ways to apply deltas.

A repository's own code loads this folder under another name, without importing mediator_hf. So
the files that it loads import only each other, by relative imports, and know the runtime's objects
by their attributes: under trust_remote_code the classes are other copies.
"""

from .backend import apply_deltas, apply_lookup, kept_bytes, packed_linear
from .norms import apply_vectors

# Shipped code with another number runs without these kernels. See runtime/products.py.
SEAM_VERSION = 2

__all__ = [
    "SEAM_VERSION",
    "apply_deltas",
    "apply_lookup",
    "apply_vectors",
    "kept_bytes",
    "packed_linear",
]
