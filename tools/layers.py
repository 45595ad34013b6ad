"""Holds imports and includes to the lines of who may use whom.

    integrations -> public ops -> back end -> _runtime

Every import counts, wherever it stands, and so does a module that is named to `import_module` or
`Deferred`. Importing the package must not import Triton.
"""

import ast
import functools
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path

# Any layer may use these, so that all word their refusals alike and see the same switches.
_FOR_ANY_LAYER = ("tilewright._runtime.checks", "tilewright._runtime.modes")
_API = ("api", "entry", "plan", "weights")  # an op's modules that face its callers
_BACKENDS = ("cuda", "triton", "ascend", "torch")
_FUSES = {"tilewright.ops.lora.linear.": "gemm"}  # ops that are built on another family too
_UNSHIPPED = ("kernels", "tests", "tools", "examples")
_TRITON = re.compile(r"(triton|tilewright\.(ops(\.\w+){1,2}\.triton|_runtime\.triton_\w+))(\.|$)")

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"](.+?)[>"]', re.MULTILINE)
_PYTHON_HEADER = re.compile(r"pybind11/|(.*/)?Python\.h$")
_MAY_SEE_PYTHON = re.compile(
    r"csrc/(\w+/\w+/(\w+/)?binding\.(cc|h)|common/(cuda/host|ascend)/(binding|python|signature)\.h)"
)


def violations(root: Path) -> list[str]:
    """Each as `path:line: what is used: the rule that forbids it`."""
    return [*_python_violations(root), *_cpp_violations(root)]


def _python_violations(root: Path) -> Iterator[str]:
    public = _public_names(root / "python/tilewright/__init__.py")
    for path in sorted([*root.glob("python/**/*.py"), *root.glob("kernels/**/*.py")]):
        file = path.relative_to(root)
        parts = file.with_suffix("").parts[file.parts[0] == "python" :]
        user = ".".join(parts)
        for line, used, is_eager in _uses(ast.parse(path.read_text()), ".".join(parts[:-1])):
            rule = _broken_rule(user, used, public)
            if is_eager and _TRITON.match(used) and not _TRITON.match(user):
                rule = rule or "only the Triton back ends import Triton, and they are `Deferred`"
            if rule:
                yield f"{file}:{line}: {used}: {rule}"


def _public_names(init: Path) -> set[str]:
    for node in ast.parse(init.read_text()).body:
        match node:
            case ast.Assign([ast.Name("__all__")], names):
                return {*ast.literal_eval(names), "__version__"}
    return set()


def _uses(node: ast.AST, package: str, eager: bool = True) -> Iterator[tuple[int, str, bool]]:
    """The line and full name of each use, and whether it runs when the module is imported."""
    match node:
        case ast.Import(names):
            yield from ((node.lineno, alias.name, eager) for alias in names)
        case ast.ImportFrom(module, names, level):
            source = importlib.util.resolve_name("." * level + (module or ""), package)
            yield from ((node.lineno, f"{source}.{alias.name}", eager) for alias in names)
        case ast.Call(function, [ast.Constant(str(name)), *_]):
            if (called := ast.unparse(function)).endswith(("import_module", "Deferred")):
                yield node.lineno, name, eager and called.endswith("import_module")
        # In kernels/, `tilewright` is a parameter: a case is given what it runs.
        case ast.Attribute() if package.startswith("tilewright") and _is_ours(node):
            yield node.lineno, ast.unparse(node), False
            return
    for child in ast.iter_child_nodes(node):
        is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        is_late = isinstance(node, ast.FunctionDef) or is_for_types
        yield from _uses(child, package, eager and not is_late)


def _is_ours(node: ast.Attribute) -> bool:
    return bool(re.fullmatch(r"tilewright[.\w]+", ast.unparse(node)))


def _broken_rule(user: str, used: str, public: set[str]) -> str | None:
    # As in tilewright.ops.lora: the top, the layer and the family.
    own_top, own_layer, own_family, _ = _padded(user)
    top, layer, family, _ = _padded(used)
    if own_top == "kernels":
        is_product = top in ("tilewright", "tests", "tools")  # the latter two import it
        return "oracles never import the product" if is_product else None
    if top in _UNSHIPPED:
        return "the product imports nothing that is not shipped"
    if top != "tilewright" or ".".join([top, layer, family]) in _FOR_ANY_LAYER:
        return None
    if own_layer == "integrations":
        if layer != "integrations":
            return None if layer in ("", *public) else "integrations use the public ops alone"
        is_shared = family == own_family or family.startswith("_")
        return None if is_shared else "integrations never import each other"
    if own_layer == "_runtime":
        return None if layer == "_runtime" else "the runtime knows no op"
    if own_layer != "ops":
        return "nothing else imports an integration" if layer == "integrations" else None
    if layer == "_runtime":
        return None
    fused = [other for prefix, other in _FUSES.items() if user.startswith(prefix)]
    if layer != "ops" or family not in (own_family, *fused):
        return "an op imports only itself and the runtime"
    own_part, part = _part(user), _part(used)
    if own_part not in _API and part not in (None, own_part):
        return "back ends, and what they share, import neither the API nor another back end"
    return None


def _part(name: str) -> str | None:
    """The API module or back end that it lies in, in a family or in a subpackage of one."""
    return next((part for part in name.split(".")[3:5] if part in (*_API, *_BACKENDS)), None)


def _padded(name: str) -> list[str]:
    return [*name.split("."), "", "", ""][:4]


def _cpp_violations(root: Path) -> Iterator[str]:
    paths = (path for path in sorted(root.glob("csrc/**/*")) if path.is_file())
    includes = {str(path.relative_to(root)): list(_includes(path, root)) for path in paths}

    @functools.cache
    def leads_to_python(header: str) -> bool:
        reached = [header]
        for name in reached:
            reached += {other for _, other in includes.get(name, ())}.difference(reached)
        return any(map(_PYTHON_HEADER.match, reached))

    for file, headers in includes.items():
        for line, header in headers:
            rule = _broken_cpp_rule(file, header)
            if leads_to_python(header) and not _MAY_SEE_PYTHON.fullmatch(file):
                rule = rule or "only a binding sees Python"
            if rule:
                yield f"{file}:{line}: {header}: {rule}"


def _includes(path: Path, root: Path) -> Iterator[tuple[int, str]]:
    """The line of each, and its path from the root if it is ours."""
    text = path.read_text(errors="replace")
    for match in _INCLUDE.finditer(text):
        beside = path.parent / match[1]
        header = os.path.relpath(beside, root) if beside.exists() else os.path.normpath(match[1])
        yield text.count("\n", 0, match.start()) + 1, header


def _broken_cpp_rule(file: str, header: str) -> str | None:
    _, own_family, own_backend, _ = _padded(file.replace("/", "."))
    top, family, backend, _ = _padded(header.replace("/", "."))
    if top in _UNSHIPPED:
        return "the product includes nothing that is not shipped"
    if top != "csrc":
        return None
    if family not in (own_family, "common"):
        return "a family sees only itself and common, and common sees no family"
    if backend in _BACKENDS and backend != own_backend:
        return "back ends never include each other"
    return None
