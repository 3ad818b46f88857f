"""One Pandera model per stored table."""

import lazy_loader

# Importing Pandera takes longer than a cache hit, so `tables.fit.Fits` imports its module on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
