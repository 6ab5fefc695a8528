"""Makes up some tickets, photos and sounds, for the guide to those. It needs the extra `images`.

python examples/make_media.py FOLDER
"""

import csv
import sys
import wave
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

RATE = 16000

# A language model wrote these, and gave them their labels.
TICKETS = {
    "billing": [
        "I was charged twice this month",
        "Can I get an invoice with my company's name on it?",
        "Why has the price gone up?",
        "My card was declined at the checkout",
        "There is a payment on my statement that I do not recognise",
        "Do you accept bank transfers?",
        "The discount code was not applied",
        "When is my next payment due?",
        "The tax on my receipt is wrong",
        "I would like to pay yearly instead of monthly",
    ],
    "delivery": [
        "Where is my parcel?",
        "The courier left the box at the wrong door",
        "Can you ship to Norway?",
        "The tracking page has not changed for a week",
        "How long does shipping take?",
        "The package was marked as delivered, but it is not here",
        "Can I choose the day on which it arrives?",
        "Only one of my two boxes arrived",
        "Please send it to my office instead",
        "Has my purchase been dispatched?",
    ],
    "account": [
        "I forgot my password",
        "How do I change my email address?",
        "The code for signing in never arrives",
        "Please delete my profile",
        "My account has been locked",
        "Someone else seems to have used my account",
        "How do I turn on two-step verification?",
        "Can I pick another user name?",
        "The link to reset my password has expired",
        "I keep getting signed out",
    ],
}


def write_tickets(path: Path, *teams: str) -> None:
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["text", "label"])
        table.writerows([text, team] for team in teams for text in TICKETS[team])


def write_photo(path: Path, part: str, random: np.random.Generator) -> None:
    """A metal part on a table, at any angle."""
    table, metal = (tuple(random.integers(low, low + 40, 3)) for low in (200, 80))
    photo = Image.new("RGB", (128, 128), table)
    pen = ImageDraw.Draw(photo)
    radius = int(random.integers(30, 45))
    if part == "screw":
        pen.rectangle((44, 18, 84, 30), metal)
        pen.rectangle((58, 30, 70, 70 + radius), metal)
        for y in range(40, 70 + radius, 7):
            pen.line((54, y, 74, y + 3), metal, 2)
    else:
        pen.regular_polygon((64, 64, radius), 6 if part == "nut" else 60, fill=metal)
        pen.circle((64, 64), radius * 0.45, table)

    shift = tuple(random.integers(-12, 12, 2))
    photo = photo.rotate(random.uniform(0, 360), Image.BICUBIC, translate=shift, fillcolor=table)
    path.parent.mkdir(parents=True, exist_ok=True)
    photo.save(path)


def write_sound(path: Path, kind: str, random: np.random.Generator) -> None:
    """One second of it, at any pitch, in a little noise."""
    t = np.arange(RATE) / RATE
    pitch = 2 * np.pi * random.uniform(0.9, 1.1)
    signal = {
        "alarm": np.sin(2000 * pitch * t) * (t % 0.25 < 0.12),
        "bell": np.sin(700 * pitch * t) * np.exp(-4 * t),
        "siren": np.sin(900 * pitch * t + 120 * np.sin(2 * pitch * t)),
    }[kind]
    samples = 0.5 * signal + random.normal(0, 0.02, RATE)

    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(RATE)
        file.writeframes((32767 * samples).astype("<i2").tobytes())


def main(folder: Path) -> None:
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    write_tickets(folder / "tickets.csv", "billing", "delivery")
    write_tickets(folder / "more-tickets.csv", "account")

    for number in range(6):
        for part in ("nut", "washer"):
            write_photo(folder / f"parts/{part}/{number}.png", part, random)
        write_photo(folder / f"more-parts/screw/{number}.png", "screw", random)
        for kind in ("alarm", "bell"):
            write_sound(folder / f"sounds/{kind}/{number}.wav", kind, random)
        write_sound(folder / f"siren-{number}.wav", "siren", random)

    for letter, part in zip("abc", ("washer", "screw", "nut"), strict=True):
        write_photo(folder / f"belt/{letter}.png", part, random)
    for letter, kind in zip("abc", ("bell", "siren", "alarm"), strict=True):
        write_sound(folder / f"heard/{letter}.wav", kind, random)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
