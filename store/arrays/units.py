"""Units of length, time and pressure, as metadata spells them."""

_PREFIXES = {
    ("pico", "p"): 1e-12,
    ("nano", "n"): 1e-9,
    ("micro", "u", "\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}"): 1e-6,
    ("milli", "m"): 1e-3,
    ("centi", "c"): 1e-2,
    ("deci", "d"): 1e-1,
    ("",): 1.0,
    ("kilo", "k"): 1e3,
}


def _prefixed(*names: str, scale: float = 1.0) -> dict[str, float]:
    return {
        prefix + name: float(f"{factor * scale:.0e}")
        for spellings, factor in _PREFIXES.items()
        for prefix in spellings
        for name in names
    }


_MICRONS = {
    **_prefixed("m", "meter", "metre", "meters", "metres", scale=1e6),
    **dict.fromkeys(("micron", "microns"), 1.0),
    **dict.fromkeys(("angstrom", "angstroms", "\u00c5", "\u212b"), 1e-4),
    **dict.fromkeys(("inch", "inches"), 25400.0),
}
_SECONDS = {
    **_prefixed("s", "sec", "secs", "second", "seconds"),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
}
_PASCALS = {
    **dict.fromkeys(("pa", "pascal", "pascals"), 1.0),
    **dict.fromkeys(("hpa", "hectopascal", "hectopascals"), 100.0),
    **dict.fromkeys(("mb", "mbar", "millibar", "millibars"), 100.0),
    **dict.fromkeys(("kpa", "kilopascal", "kilopascals"), 1e3),
    **dict.fromkeys(("dbar", "decibar", "decibars"), 1e4),
    **dict.fromkeys(("bar", "bars"), 1e5),
}


def microns_per(unit: str | None) -> float | None:
    return _MICRONS.get(_spelling(unit))


def seconds_per(unit: str | None) -> float | None:
    return _SECONDS.get(_spelling(unit))


def pascals_per(unit: str) -> float | None:
    return _PASCALS.get(unit.lower())


def _spelling(unit: str | None) -> str:
    """Case counts only in symbols: Mm is not mm."""
    unit = (unit or "").strip()
    return unit.lower() if len(unit) > 2 else unit
