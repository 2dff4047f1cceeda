"""What every producer shares: `SCRIPT MODEL_FOLDER OUT VARIANT`, and a little text to calibrate on.

The checkpoints show what each tool writes, not how well it quantizes, so the settings are the quickest that work.
"""

import argparse
import os
from collections.abc import Iterable

# Everything is local. Import this module before the tool.
os.environ["HF_HUB_OFFLINE"] = "1"

GROUP_SIZE = 64  # the largest that divides SmolLM2-135M's 576 channels
SENTENCES = [
    "The ferry leaves the harbour at seven, and in winter it often waits an hour for the fog to lift.",
    "To find the median of a list, sort it and take the middle value, or the mean of the two middle values.",
    "def area(radius):\n    return 3.14159 * radius ** 2\n",
    "Knead the dough for ten minutes, cover it with a damp cloth and let it rise somewhere warm.",
    "Why do leaves turn yellow? As the days shorten, trees break down chlorophyll and other pigments show.",
    "The committee met on 14 March 1962 and voted, by nine to four, to rebuild the bridge in steel.",
    "She read the letter twice, folded it into her coat and said, 'We had better leave tonight.'",
    "A current of 2 amperes through a resistance of 6 ohms needs 12 volts and gives off 24 watts of heat.",
    "Prices rose faster than wages last year, so most households saved less and borrowed more.",
    "Our goalkeeper stopped a penalty in the last minute, and the whole village sang on the way home.",
    "Wash the cut with clean water, press on it until the bleeding stops, and see a doctor if it swells.",
    "Each request carries a key; the server looks it up in a hash table and returns the value as JSON.",
]


def arguments(description: str, variants: Iterable[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("variant", choices=list(variants))
    return parser.parse_args()


def calibration_texts() -> list[str]:
    """Return two texts of about 280 tokens: the sentences forwards and backwards."""
    return [" ".join(SENTENCES), " ".join(reversed(SENTENCES))]
