"""What `harness view` costs: python benchmarks/view.py LOG [LOG]. It needs playwright, and chromium on PATH."""

import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

RUNS = 3


def cpu_seconds(*arguments: str) -> float:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent()
    subprocess.run([sys.executable, "-m", "harness", *arguments], stdout=subprocess.DEVNULL, check=False)
    return spent() - before


def browser_seconds(page: Path) -> tuple[float, float]:
    """CPU time of the tab's main thread: until the page is drawn, and for one step down the timeline."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        tab = browser.new_page(viewport={"width": 1360, "height": 900}, offline=True)
        session = tab.context.new_cdp_session(tab)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})

        def spent() -> float:
            metrics = session.send("Performance.getMetrics")["metrics"]
            return float(next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration"))

        tab.goto(page.as_uri())
        tab.wait_for_selector("#loading", state="detached")
        drawn = spent()
        tab.focus("#rows")
        before = spent()
        for _ in range(10):
            tab.keyboard.press("PageDown")
        return drawn, (spent() - before) / 10


def main(logs: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder) / "page.html"
        judge = "check" if len(logs) == 1 else "diff"
        runs = [(cpu_seconds("view", *logs, "-o", str(page)), cpu_seconds(judge, *logs)) for _ in range(RUNS)]
        ours, peer = map(min, zip(*runs, strict=True))
        drawn, step = browser_seconds(page)
        megabytes = sum(Path(log).stat().st_size for log in logs) / 1e6
        print(f"logs {megabytes:.1f} MB, page {page.stat().st_size / 1e6:.1f} MB")
        print(f"written in {ours:.1f} CPU s, {ours / peer:.1f} times `harness {judge}`")
        print(f"drawn in {drawn:.2f} CPU s; a step down the timeline takes {step * 1000:.0f} ms")


if __name__ == "__main__":
    main(sys.argv[1:])
