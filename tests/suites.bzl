"""Turns the files named *_test.py into targets, one for each kind of hardware."""

load("//tools/rules:ascend.bzl", "NEEDS_NPU")
load("//tools/rules:python.bzl", "pytest_test")
load("//tools/rules:toolchain.bzl", "NEEDS_DOWNLOADS")

_COMMON = [":harness", "//:pyproject.toml", "//python:tilewright"]

# What torch_npu needs to find CANN and its device.
_CANN_SETTINGS = [
    "ASCEND_HOME_PATH",
    "ASCEND_OPP_PATH",
    "ASCEND_RT_VISIBLE_DEVICES",
    "ASCEND_TOOLKIT_HOME",
    "LD_LIBRARY_PATH",
]

def cpu_test(name, deps = [], env = {}, tags = ["cpu"], **attributes):
    """Runs on any machine, and never sees its GPU."""
    pytest_test(
        name = name,
        timeout = "eternal",
        device = "cpu",
        # Bazel runs one test on each core.
        env = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} | env,
        tags = tags,
        deps = _COMMON + deps,
        **attributes
    )

def cpu_and_newest_tests(name, **attributes):
    """<name>_cpu on the toolchain, and <name>_newest on the newest torch and engines."""
    cpu_test(name + "_cpu", **attributes)
    cpu_test(
        name + "_newest",
        python = "@newest//:python",
        tags = ["newest"],
        target_compatible_with = NEEDS_DOWNLOADS,
        **attributes
    )

def gpu_test(name, deps = [], **attributes):
    """Has the GPU to itself, and keeps it busy with several workers while others compile."""
    pytest_test(
        name = name,
        timeout = "eternal",
        args = ["--numprocesses=logical", "--maxprocesses=12", "--dist=worksteal"],
        device = "cuda",
        env_inherit = ["CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH"],
        tags = ["exclusive", "gpu"],
        target_compatible_with = ["//tools/platforms:sm90"],
        deps = _COMMON + deps,
        **attributes
    )

def _suites(name):
    """A family's suites that run its kernels, and those that only compile them."""
    compiling = native.glob([name + "/*compile_test.py"])
    return native.glob([name + "/*_test.py"], exclude = compiling), compiling

def ascend_tests(name):
    """<name>_ascend_sim and <name>_npu: the family's suites, on the Ascend back end."""
    family = "//kernels/" + name
    shared = {"backends": ["ascend"], "family": family, "srcs": _suites(name)[0]}
    cpu_test(
        name + "_ascend_sim",
        args = ["--backend-tests-only"],
        target_compatible_with = NEEDS_DOWNLOADS,
        deps = [family + ":ascend_sim"],
        **shared
    )
    pytest_test(
        name = name + "_npu",
        timeout = "eternal",
        args = ["--backend-tests-only"],
        device = "npu",
        env_inherit = _CANN_SETTINGS,
        tags = ["exclusive", "npu"],
        target_compatible_with = NEEDS_NPU,
        deps = _COMMON + [family + ":ascend"],
        **shared
    )

def family_tests(name, also_runs = []):
    """<name>_cpu, _newest, _gpu and _compile, which compiles for a GPU without using one.

    Args:
      name: the family's.
      also_runs: the other families on which its fused ops are built.
    """
    family = "//kernels/" + name
    extensions = ["//kernels/%s:cuda" % one for one in [name] + also_runs]
    running, compiling = _suites(name)
    if running:
        cpu_and_newest_tests(name, srcs = running, family = family)
        gpu_test(name + "_gpu", srcs = running, family = family, deps = extensions)
    if compiling:
        cpu_test(name + "_compile", srcs = compiling, family = family, deps = [family + ":cuda"])

# What the Hugging Face client needs to fetch a model.
_NETWORK_SETTINGS = [
    "HF_ENDPOINT",
    "HF_HUB_DISABLE_XET",
    "HF_HUB_DOWNLOAD_TIMEOUT",
    "HF_HUB_ETAG_TIMEOUT",
    "HF_HUB_OFFLINE",
    "HTTPS_PROXY",
    "SSL_CERT_DIR",
    "SSL_CERT_FILE",
    "https_proxy",
]

_EVERY_FAMILY = ["//:examples", "//csrc", "//tools:bench_sources"]

def general_tests(name, srcs, deps = [], env = {}):
    """<name>_cpu, <name>_newest and <name>_gpu, for suites that may use every family."""
    shared = {"env": env, "srcs": srcs}
    deps = deps + _EVERY_FAMILY
    cpu_and_newest_tests(name, deps = deps, env_inherit = _NETWORK_SETTINGS, **shared)
    gpu_test(name + "_gpu", deps = deps + ["//kernels:extensions"], **shared)

def oldest_test(name, srcs):
    """<name>_oldest, on the oldest transformers and PEFT. Wildcards leave it out."""
    cpu_test(
        name + "_oldest",
        srcs = srcs,
        env_inherit = _NETWORK_SETTINGS,
        python = "@oldest//:python",
        tags = ["manual"],
        deps = _EVERY_FAMILY,
    )

def wheel_test(name, engine, python):
    """Runs on an engine's own Python and torch. Wildcards and suites leave it out, and fetch nothing."""
    pytest_test(
        name = name,
        timeout = "eternal",
        srcs = native.glob(["integrations/%s/wheel/*_test.py" % engine]),
        device = "cpu",
        env = {"OMP_NUM_THREADS": "1"},
        python = python,
        tags = ["manual"],
        deps = _COMMON + ["//:project", "//kernels", "//tools:bench_sources"],
    )
