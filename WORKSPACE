workspace(name = "tilewright")

load("//third_party:pins.bzl", "CUTLASS", "PYTHON")
load("//tools/repositories:families.bzl", "families")
load("//tools/repositories:hardware.bzl", "hardware")
load("//tools/repositories:toolchain.bzl", "toolchain")
load("//tools/repositories:wheel_headers.bzl", "wheel_headers")

families(name = "families")

hardware(name = "hardware")

toolchain(
    name = "toolchain",
    packages = PYTHON,
    requirements = "//third_party:python/requirements.txt",
)

wheel_headers(
    name = "cutlass",
    includes = CUTLASS.includes,
    requirement = CUTLASS.requirement,
    sha256 = CUTLASS.sha256,
)
