"""The base class of the public classes that pickle with explicit, versioned state."""

from typing import Any, Self


class Picklable:
    """Delegate the pickled state to `xpcluster.pickling`.

    A public subclass sets ``__module__ = "xpcluster"``, so that its pickles use its public name.
    The imports are deferred because `pickling` depends on the subclasses.
    """

    def __getstate__(self) -> dict[str, Any]:
        from xpcluster.pickling import encode_state

        return encode_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from xpcluster.pickling import decode_state

        vars(self).update(decode_state(type(self), state))

    def __copy__(self) -> Self:
        """Bypass `__getstate__`, which loads a memory-mapped image."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate
