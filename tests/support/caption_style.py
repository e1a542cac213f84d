"""A caption style to learn, on 24 photographs from Debian's tuxpaint-stamps-default.

The captions are model-written. The unseen photographs are those of `support.photos`.
"""

import re
from pathlib import Path

from support.photos import SUBJECTS

STAMPS = Path("/usr/share/tuxpaint/stamps")
_SHOWN = {
    "food/fruit/orange_seville": ("an orange", "orange"),
    "food/fruit/Cherry_Stella": ("a cherry", "red"),
    "food/fruit/Strawberry2": ("a strawberry", "red"),
    "food/fruit/avocado": ("an avocado", "green"),
    "food/spices/ginger": ("a ginger root", "brown"),
    "household/Lightbulb": ("a light bulb", "white"),
    "household/tools/spade": ("a spade", "grey"),
    "plants/trees/holm_oak": ("an oak tree", "green"),
    "plants/trees/liberia-palm": ("a palm tree", "green"),
    "plants/flowers/daffodil": ("a daffodil", "yellow"),
    "plants/flowers/anemone_red": ("a flower", "red"),
    "space/planets/5_jupiter": ("the planet Jupiter", "brown"),
    "seasonal/candle": ("a candle", "white"),
    "seasonal/christmas/Roast_turkey": ("a roast turkey", "brown"),
    "animals/insects/mantis": ("a praying mantis", "green"),
    "animals/mammals/bears/european-bear": ("a bear", "brown"),
    "animals/mammals/cats/tiger_sumatran": ("a tiger", "orange"),
    "animals/birds/pelican": ("a pelican", "white"),
    "animals/fish/lobster": ("a lobster", "red"),
    "vehicles/emergency/firetruck": ("a fire truck", "red"),
    "vehicles/flight/balloon360": ("a hot air balloon", "yellow"),
    "vehicles/flight/planes/747": ("an airplane", "white"),
    "vehicles/masstransit/green_korean_bus": ("a bus", "green"),
    "people/fireman240a": ("a firefighter", "yellow"),
}
CAPTIONS = {
    f"{name}.png": f"Subject: {subject} | Colour: {colour} | #archive"
    for name, (subject, colour) in _SHOWN.items()
}


def is_right(photo: str, caption: str) -> bool:
    """Whether the caption of an unseen photograph has the style and names its subject."""
    styled = re.fullmatch(r"Subject: ([^|]+) \| Colour: [^|]+ \| #archive", caption.strip())
    return bool(styled) and any(word in styled[1].lower() for word in SUBJECTS[photo])
