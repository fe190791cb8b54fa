from .input_model import InputModel as Member  # noqa: F401
from .sources import Source

licence = Source.licence
