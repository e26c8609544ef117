"""What the objects that own something in a model's library have in common."""

from typing import ClassVar, NoReturn, SupportsIndex

from mpkc.errors import InputError


class Uncopyable:
    """A copy would share the original's resource, and dropping either would free it under the other."""

    _instead_of_a_copy: ClassVar[str]

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        """copy.copy, copy.deepcopy and pickle all call this."""
        raise InputError(f"a {type(self).__name__} can't be copied or pickled; {self._instead_of_a_copy}")
