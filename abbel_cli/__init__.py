"""Train and evaluate LLM agents that act from a short written belief.

`__init__.pyi` lists the public API. A name's module is imported when the name is first used.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
