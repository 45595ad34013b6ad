"""Spares Triton's interpreter the half of its time that changes no result."""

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
