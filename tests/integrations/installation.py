"""This project as a server finds it."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """A folder into which pip has installed this project, with its entry points."""
    site = tmp_path_factory.mktemp("site")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", f"--target={site}"]
    project = Path(__file__).parents[2]
    subprocess.check_call([sys.executable, "-m", "pip", "install", *options, project])
    return site
