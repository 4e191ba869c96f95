"""What the manual says of operators."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "models.md"


def listed_as_refused():
    table = re.search(
        r"^\| Kind \| Refused operators \|\n(\|.*\n)+", PAGE.read_text(), re.MULTILINE
    )
    return re.findall(r"`([\w.]+)`", table[0])
