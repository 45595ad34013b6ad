"""Runs a program while a repository is fetched."""

_SECONDS_FOR_A_DOWNLOAD = 3600

def output_of(ctx, command, remedy = ""):
    """What the command prints. If it fails, so does the build, with its errors and the remedy."""
    result = ctx.execute(command, timeout = _SECONDS_FOR_A_DOWNLOAD)
    if result.return_code:
        words = " ".join([str(word) for word in command])
        fail("\n".join([words + " failed:", result.stdout + result.stderr, remedy]))
    return result.stdout.strip()

def program(ctx, name):
    """The path of a program that must be on PATH."""
    return ctx.which(name) or fail("%s is not on PATH" % name)

def provision(ctx, name, packages, requirements = None):
    """The folder of an environment with these conda-forge packages, and the wheels of a lock file."""
    script = ctx.path(Label("//tools:provision.py"))
    ctx.watch(script)
    command = [program(ctx, "python3"), script, name]
    if requirements:
        ctx.watch(ctx.path(requirements))
        command += ["--requirements", ctx.path(requirements)]
    prefix = output_of(ctx, command + packages)
    ctx.watch(prefix + "/.complete")
    return prefix
