from .recipe_lossless import Lossless


class Auto(Lossless):
    pass
