"""Where a model's adapted modules are, and which row each of their tokens belongs to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from peft.tuners.lora import LoraLayer
from peft.utils import other
from torch import Tensor, nn

from tilewright.integrations.peft._watch import Watch

_ONE_EXPERT = "it belongs to one expert, and sees only the tokens that chose it"


@dataclass
class _Mixture:
    """One call of a module that has `experts`, each of which is a module."""

    given: object
    inputs: list[object] = field(default_factory=list)  # of the experts
    trusting: "Site | None" = None  # a layer in one, which took its input to be the rows

    def is_soft(self) -> bool:
        """Tokens that are picked for an expert, in whatever order, make a tensor of its own."""
        shared = self.inputs[0] if len(self.inputs) > 1 else self.given
        return bool(self.inputs) and all(x is shared for x in self.inputs)


class Sites:
    """The modules under `root` that take `adapter_names`, and the blocks that hold them.

    A block is a member of a `ModuleList`, such as a decoder layer. The walk skips the adapters'
    own modules, which are most of a model's.
    """

    def __init__(self, root: nn.Module, watch: Watch) -> None:
        self.adapted: dict[Any, Site] = {}
        self.wrappers: list[tuple[nn.Module, str]] = []  # which `run_` method goes around whom
        self.mixture: _Mixture | None = None  # the innermost that is running
        self.block_input: tuple[int, ...] = ()  # the shape that the innermost running block got
        self._visit(root, "", watch)

    def run_block(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        x = _input(args, kwargs)
        outer, self.block_input = self.block_input, x.shape if isinstance(x, Tensor) else ()
        try:
            return forward(*args, **kwargs)
        finally:
            self.block_input = outer

    def run_mixture(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, mixture = self.mixture, _Mixture(_input(args, kwargs))
        self.mixture = mixture
        try:
            result = forward(*args, **kwargs)
        finally:
            self.mixture = outer
        if mixture.trusting and not mixture.is_soft():
            mixture.trusting.refuse(_ONE_EXPERT)
        return result

    def run_expert(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.mixture:
            self.mixture.inputs.append(_input(args, kwargs))
        return forward(*args, **kwargs)

    def _visit(self, module: nn.Module, path: str, watch: Watch) -> bool:
        """Returns whether there is an adapted module in `module`."""
        children = watch.table(module)
        if isinstance(module, LoraLayer):
            self.adapted[module] = Site(path, self)
            self._visit(module.base_layer, path, watch)
            return True
        found = isinstance(module, other.AuxiliaryTrainingWrapper)
        if found:
            self.adapted[module] = Site(path, self)
        for name, child in children.items():
            if child is not None and self._visit(child, f"{path}.{name}".lstrip("."), watch):
                found = True
                if isinstance(module, nn.ModuleList) and child not in self.adapted:
                    self.wrappers.append((child, "run_block"))
                if name == "experts" and child not in self.adapted:
                    self.wrappers.append((module, "run_mixture"))
                    self.wrappers += ((expert, "run_expert") for expert in child.children())
        return found


def _input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return args[0] if args else kwargs.get("hidden_states", object())


class Site(NamedTuple):
    path: str
    sites: Sites

    def tokens_per_row(self, x: Tensor, rows: int) -> int | None:
        """How many of the entries of `x` each row has, in order. None if that is not known.

        A count that the rows divide proves nothing: it may be of image patches, of the tokens that
        chose one expert, or of a batch with too few names. So the block must have got these rows.
        """
        if x.dim() == 2:
            if self._is_in_an_expert():
                return None
            block = self.sites.block_input
            if len(block) > 2 and block[0] == rows and x.shape[0] == rows * block[1]:
                return block[1]
        return 1 if x.dim() and x.shape[0] == rows else None

    def trust_expert(self, x: Tensor, rows: int) -> bool:
        """Whether `x` may be the rows, in a soft mixture. If it is none, the mixture raises."""
        mixture = self.sites.mixture
        if mixture and self._is_in_an_expert() and x.shape[0] == rows:
            mixture.trusting = self
            return True
        return False

    def refuse_layout(self, x: Tensor, rows: int) -> NoReturn:
        if self._is_in_an_expert():
            self.refuse(_ONE_EXPERT)
        block = self.sites.block_input
        self.refuse(
            f"its input, {list(x.shape)}, cannot be matched to the rows. Length of `adapter_names` "
            f"is {rows}" + (f", and the block around it got {list(block)}" if block else "")
        )

    def refuse(self, why: str) -> NoReturn:
        raise ValueError(f"a mixed batch cannot use the adapters on {self.path}: {why}")

    def _is_in_an_expert(self) -> bool:
        return ".experts." in f".{self.path}"
