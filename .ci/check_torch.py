"""Fails unless the installed torch is the given release, such as 2.13. "newest" is the README's last, or a later one.

pip takes an older release in silence where an index or a constraint hides the newer ones.
"""

import re
import sys
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

readme = (Path(__file__).parents[1] / "README.md").read_text()
tested = re.search(r"tested\s+with\s+torch\s+(.*?)\.\s", readme, re.DOTALL).group(1)
newest = max(map(Version, re.findall(r"\d+\.\d+", tested)))

(wanted,) = sys.argv[1:]
installed = Version(version("torch"))
release = Version(f"{installed.major}.{installed.minor}")
if wanted == "newest" and release < newest:
    sys.exit(f"pip installed torch {installed}, but the README names {newest}. Check pip's index and constraints.")
if wanted != "newest" and release != Version(wanted):
    sys.exit(f"pip installed torch {installed}, and not {wanted}.")
print("torch", installed)
