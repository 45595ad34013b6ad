"""Prints, as JSON, what the build needs to know of the Python that runs this."""

import json
import sys
import sysconfig
from importlib import metadata

import pybind11


def main() -> None:
    packages = sorted(f"{package.name}=={package.version}" for package in metadata.distributions())
    description = {
        "executable": sys.executable,
        "scripts": sysconfig.get_path("scripts"),
        "site_packages": sysconfig.get_path("purelib"),
        "include": sysconfig.get_path("include"),
        "pybind11_include": pybind11.get_include(),
        "extension_suffix": sysconfig.get_config_var("EXT_SUFFIX"),
        "binding_versions": [sys.version, f"pybind11=={pybind11.__version__}"],
        "package_versions": [sys.version, *packages],
    }
    print(json.dumps(description))


if __name__ == "__main__":
    main()
