"""Run the tutorial's code, and keep each figure that it shows as the next of its pictures: `pictures.py [FOLDER]`.

With no folder it redraws docs/pictures/, and has Chromium take the README's picture of the tutorial's report.
"""

import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).resolve().parents[1]
REPORT_SIZE = "--window-size=1040,850", "--force-device-scale-factor=0.75"


def run_tutorial(folder: Path) -> None:
    page = (DOCS / "tutorial.md").read_text(encoding="utf-8")
    names = re.findall(r"\]\(pictures/(.+?)\)", page)

    def show() -> None:
        plt.savefig(picture := folder / names.pop(0), dpi=90, bbox_inches="tight")
        plt.close("all")
        shrink(picture)

    plt.switch_backend("agg")
    plt.show = show
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)), {})
    if names:
        sys.exit(f"The tutorial's code shows no figure for {', '.join(names)}.")


def photograph(page: Path, picture: Path) -> None:
    browser = shutil.which("chromium") or sys.exit(f"Install Chromium to take {picture.name}. The others are done.")
    flags = "--headless", "--no-sandbox", "--hide-scrollbars", *REPORT_SIZE
    subprocess.run([browser, *flags, f"--screenshot={picture}", page.as_uri()], check=True, capture_output=True)
    shrink(picture)


def shrink(picture: Path) -> None:
    Image.open(picture).convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(picture, optimize=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve() if sys.argv[1:] else DOCS / "pictures"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        run_tutorial(folder)
        if not sys.argv[1:]:
            photograph(Path(scratch, "report.html"), folder / "report.png")
