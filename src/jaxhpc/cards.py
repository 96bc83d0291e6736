"""NVIDIA cards, under the names that people and schedulers give them."""

import re
from dataclasses import dataclass

# A card sold as 48 GB reports about 45,500 MB.
REPORTED_SHARE = 0.9


@dataclass(frozen=True)
class Card:
    name: str
    capability: float
    memory_gb: int
    data_centre: bool = True


# Where a model comes in several sizes, the smallest is first.
CARDS = (
    Card("K80", 3.7, 12),
    Card("P100", 6.0, 12),
    Card("P40", 6.1, 24),
    Card("V100", 7.0, 16),
    Card("V100-32GB", 7.0, 32),
    Card("V100S", 7.0, 32),
    Card("T4", 7.5, 16),
    Card("A100", 8.0, 40),
    Card("A100-80GB", 8.0, 80),
    Card("A30", 8.0, 24),
    Card("A10", 8.6, 24),
    Card("A40", 8.6, 48),
    Card("L4", 8.9, 24),
    Card("L40", 8.9, 48),
    Card("L40S", 8.9, 48),
    Card("H100", 9.0, 80),
    Card("H200", 9.0, 141),
    Card("GH200", 9.0, 96),
    Card("B200", 10.0, 180),
    Card("GTX 1080", 6.1, 8, data_centre=False),
    Card("RTX 2080", 7.5, 8, data_centre=False),
    Card("Quadro RTX 5000", 7.5, 16, data_centre=False),
    Card("Quadro RTX 6000", 7.5, 24, data_centre=False),
    Card("Quadro RTX 8000", 7.5, 48, data_centre=False),
    Card("RTX 3090", 8.6, 24, data_centre=False),
    Card("A5000", 8.6, 24, data_centre=False),
    Card("A6000", 8.6, 48, data_centre=False),
    Card("RTX 4090", 8.9, 24, data_centre=False),
    Card("RTX 6000 Ada", 8.9, 48, data_centre=False),
)


def name_pattern(name: str) -> str:
    """Matches a card's full name if it has each word of `name`: A100 finds no A1000, and L40 no L40S."""
    words = re.findall(r"[a-z]{3,}|[a-z]{0,2}\d+[a-z]*|[a-z]+", name.lower())
    patterns = (re.sub(r"(?<=\d)gb?$", "(gb?)?", word) for word in words)
    return "^" + "".join(f"(?=(.*[^a-z0-9]|.*[gr]tx)?{pattern}(ti)?([^a-z0-9]|$))" for pattern in patterns)


def has_name(full_name: str, name: str) -> bool:
    spaced = re.sub(r"([gr]tx)(?=\d)", r"\1 ", full_name.lower())
    return re.search(name_pattern(name), spaced) is not None


def find_card(full_name: str) -> Card | None:
    """The most specific card that a name such as 'NVIDIA A100-SXM4-80GB' or 'a100_80' can mean."""
    return max(
        (card for card in CARDS if has_name(full_name, card.name)), key=lambda c: len(c.name), default=None
    )
