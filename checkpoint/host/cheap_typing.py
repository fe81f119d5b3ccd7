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
            return namedtuple(name, body["__annotations__"], module=body["__module__"])

    class NamedTuple(metaclass=_Maker):
        pass
