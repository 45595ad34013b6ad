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

def provision(ctx, packages, requirements = None):
    """The folder of an environment with third_party/conda/<packages>.lock, and a lock of wheels."""
    labels = [Label("//tools:provision.py"), Label("//third_party:conda/%s.lock" % packages)]
    files = [ctx.path(label) for label in labels + [requirements] if label]
    for file in files:
        ctx.watch(file)
    prefix = output_of(ctx, [program(ctx, "python3")] + files)
    ctx.watch(prefix + "/.complete")
    return prefix
