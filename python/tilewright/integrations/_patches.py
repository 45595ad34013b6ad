"""Changes to an engine's classes and modules, each with its undoing."""

from contextlib import ExitStack


class Patches(ExitStack):
    """`close` undoes them all, the last first, along with any `callback`."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()  # of the attributes that are patched

    def patch(self, owner: object, name: str, value: object) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)
        self.names.add(name)
        self.callback(self.names.discard, name)
