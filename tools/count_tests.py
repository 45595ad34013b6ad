"""Prints the totals of a `bazel test`, from its --build_event_json_file.

Bazel counts targets; this counts the test cases in them. A target that failed with no failing case
to show for it counts as one failure, and one that the hardware cannot run as one skip.
"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def _outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    if tags & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in tags else "passed"


def _count_run(result: dict[str, Any]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for output in result.get("testActionOutput", ()):
        if output["name"] == "test.xml":
            report = ElementTree.parse(unquote(urlparse(output["uri"]).path))
            counts.update(map(_outcome, report.iter("testcase")))
    if result.get("status") != "PASSED":
        counts["failed"] = counts["failed"] or 1
    return counts


def _count_event(event: dict[str, Any]) -> Counter[str]:
    if "testResult" in event:
        return _count_run(event["testResult"])
    if "targetCompleted" in event["id"]:
        if event.get("aborted", {}).get("reason") == "SKIPPED":
            return Counter(skipped=1)
        if not event.get("completed", {}).get("success"):
            return Counter(failed=1)
    return Counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("events", type=Path)
    totals: Counter[str] = Counter()
    for line in parser.parse_args().events.read_text().splitlines():
        totals += _count_event(json.loads(line))
    print(", ".join(f"{totals[name]} {name}" for name in ("passed", "failed", "skipped")))


if __name__ == "__main__":
    main()
