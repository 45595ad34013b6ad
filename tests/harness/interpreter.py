"""Changes to Triton's interpreter: less repeated work, and what engines' kernels need of it."""

import ast
from dataclasses import replace

from triton.runtime import interpreter


def skip_repeated_work():
    # It works out whether each integer operation overflows, and then looks only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches all of `triton.language` again at each call of a device function, though the
    # patches stay until the launch ends.
    patch, restore, scopes = interpreter._patch_lang, interpreter._LangPatchScope.restore, {}

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return scopes[function.__module__]

    def end_launch(scope):
        scopes.clear()
        restore(scope)

    interpreter._patch_lang, interpreter._LangPatchScope.restore = patch_once, end_launch


def count_in_tensors(transformer, loop):
    """The interpreter counts in Python's ints, which have no `to`. An assignment converts one."""
    if ast.unparse(loop.iter).startswith(("range(", "tl.range(")):
        name = loop.target.id
        loop.body.insert(0, ast.copy_location(ast.parse(f"{name} = {name}").body[0], loop))
    return transformer.generic_visit(loop)
