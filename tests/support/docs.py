import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page):
    """A page's code blocks, the first of each kind, by what follows their opening fence."""
    return dict(reversed(re.findall(r"^```(.+)\n((?s:.*?))^```", (ROOT / page).read_text(), re.M)))
