"""`typing.NamedTuple` for the path of a state query: `typing` takes longer to import than it all.

Fields only: no defaults and no methods. The module must postpone its annotations.
"""

from collections import namedtuple

__all__ = ["NamedTuple"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NamedTuple
else:

    class _Maker(type):
        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            made = namedtuple(name, body["__annotations__"], module=body["__module__"])
            made.__doc__ = body.get("__doc__", made.__doc__)
            made.__annotations__ = body["__annotations__"]
            return made

    class NamedTuple(metaclass=_Maker):
        pass
