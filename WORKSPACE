workspace(name = "tilewright")

load("//third_party:pins.bzl", "CUTLASS", "OTHER_PYTHONS", "PTO")
load("//tools/repositories:compilers.bzl", "cann", "compiler")
load("//tools/repositories:environment.bzl", "environment")
load("//tools/repositories:families.bzl", "families")
load("//tools/repositories:hardware.bzl", "hardware")
load("//tools/repositories:toolchain.bzl", "toolchain")
load("//tools/repositories:wheel_headers.bzl", "wheel_headers")

families(name = "families")

hardware(name = "hardware")

toolchain(
    name = "toolchain",
    requirements = "//third_party:python/requirements.txt",
)

wheel_headers(
    name = "cutlass",
    includes = CUTLASS.includes,
    requirement = CUTLASS.requirement,
    sha256 = CUTLASS.sha256,
)

wheel_headers(
    name = "pto",
    includes = PTO.includes,
    pip_options = PTO.pip_options,
    requirement = PTO.requirement,
    sha256 = PTO.sha256,
)

compiler(name = "compiler")

cann(name = "cann")

[
    environment(
        name = name,
        requirements = "//third_party/%s:requirements.txt" % name,
    )
    for name in ("newest", "sglang", "vllm", "vllm_newest")
]

environment(
    name = "oldest",
    overlay = True,
    requirements = "//third_party/oldest:requirements.txt",
)

[
    environment(
        name = "python" + version,
        version = version,
    )
    for version in OTHER_PYTHONS
]

new_local_repository(
    name = "docs",
    build_file_content = """\
filegroup(
    name = "docs",
    srcs = glob(["*.md"]),
    visibility = ["//visibility:public"],
)
""",
    path = "docs",
)
