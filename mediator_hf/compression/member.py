from .expert import TRIAL_SHARE  # noqa: F401
from .expert import ExpertCompressor as Member  # noqa: F401
