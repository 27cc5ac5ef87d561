"""The formats of numbers, dates and booleans, as patterns for both RE2 and `re`."""

import re
from typing import NamedTuple

from gpugnok.data.sql_text import literal

#: Missing values, in a column of numbers, dates or booleans.
MARKERS = (
    *("", "NA", "na", "N/A", "n/a", "N.A.", "n.a.", "#N/A", "<NA>", "NULL", "Null", "null"),
    *("(null)", "None", "none", "NaN", "nan", "NAN", "NaT", "\\N", "?"),
)
PADDING = " \t\u00a0\u202f\u3000"
#: A column takes the last of its cells' types. VARCHAR is for integers too long for BIGINT.
TYPES = ["BOOLEAN", "TIME", "BIGINT", "VARCHAR", "DOUBLE", "DATE", "TIMESTAMP", "TIMESTAMPTZ"]


class Format(NamedTuple):
    pattern: str
    #: The type under each convention that reads it. DuckDB itself reads "plain" numbers, "iso"
    #: dates and the like; "point" and "comma" are decimal marks; the rest are in _DATE_FORMATS.
    types: dict[str, str]
    unit: str = ""


_GAPS = " '’\u00a0\u202f\u2009"
_CURRENCY = "[$€£¥₹]"
_EXPONENT = "(?:[eE][-+]?[0-9]+)?"
_LEAD, _BYTE = "[1-9][0-9]{0,2}", "(?:1[0-9][0-9]|2[0-4][0-9]|25[0-5])"
_BY_COMMAS = f"(?:{_LEAD}(?:[,{_GAPS}][0-9]{{3}}){{1,5}}|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}})"
_BY_POINTS = f"{_LEAD}(?:[.{_GAPS}][0-9]{{3}}){{1,5}}"
_FRACTION = f"(?:(?:0|[1-9][0-9]*)(?:[.][0-9]*)?|[.][0-9]+){_EXPONENT}"
INTEGER, ADDRESS = "(?:0|[1-9][0-9]{0,17}|[1-8][0-9]{18})", f"{_LEAD}(?:[.]{_BYTE}){{3}}"
#: Three digits follow the only mark, so it may mark decimals or thousands.
AMBIGUOUS = f"{_LEAD}[.][0-9]{{3}}", f"{_LEAD},[0-9]{{3}}"
#: Narrow formats come first, here and below. None has a leading zero, which makes a code.
_NUMBERS = {
    INTEGER: dict.fromkeys(("plain", "point", "comma"), "BIGINT"),
    "[1-9][0-9]*": {"plain": "VARCHAR", "point": "DOUBLE", "comma": "DOUBLE"},
    AMBIGUOUS[0]: {"plain": "DOUBLE", "point": "DOUBLE", "comma": "BIGINT"},
    AMBIGUOUS[1]: {"point": "BIGINT", "comma": "DOUBLE"},
    _FRACTION: {"plain": "DOUBLE", "point": "DOUBLE"},
    f"{_LEAD}(?:[{_GAPS}][0-9]{{3}}){{1,5}}": {"point": "BIGINT", "comma": "BIGINT"},
    _BY_COMMAS: {"point": "BIGINT"},
    ADDRESS: {"comma": "BIGINT"},
    _BY_POINTS: {"comma": "BIGINT"},
    f"{_BY_COMMAS}[.][0-9]*": {"point": "DOUBLE"},
    f"(?:{_FRACTION.replace('[.]', ',')}|{_BY_POINTS},[0-9]*)": {"comma": "DOUBLE"},
}
_DIGITS = f"[0-9.,](?:[0-9.,{_GAPS}]*[0-9])?[.,]?{_EXPONENT}"
_AMOUNT = re.compile(
    "(?=(?P<open>[^0-9]*[(])?)"  # accountants write ($5) and $(5)
    f"(?P<before>[(]?[-+−]?(?P<currency>{_CURRENCY})? ?[-−(]?)(?P<digits>{_DIGITS})"
    "(?P<after>(?(open)[)]|[-−]?)"
    f"(?(currency)|(?P<unit>[ \u00a0]?(?:{_CURRENCY}|%|°[CF]?)|[ \u00a0][A-Za-zµΩ/²³]{{1,10}})?))"
)
_MAGNITUDE = re.compile(r"[kKMB]|(?i:[mb]n|mio|mrd|thousand|[a-z]+illions?|lakhs?|crores?)")

_DAY, _MONTH, _YEAR = "(?:0?[1-9]|[12][0-9]|3[01])", "(?:0?[1-9]|1[0-2])", "[0-9]{4}"
_NAMES = "january|february|march|april|may|june|july|august|september|october|november|december"
_SHORT_NAMES = "|".join(name[:3] for name in _NAMES.split("|"))
_FIELDS = {"%d": _DAY, "%m": _MONTH, "%Y": _YEAR, "%y": "[0-9]{2}", ".": "[.]"}
_FIELDS |= {"%b": f"(?i:{_SHORT_NAMES})", "%B": f"(?i:{_NAMES})"}
_CLOCK = "(?:[01]?[0-9]|2[0-3]):[0-5][0-9](?::[0-5][0-9](?:[.][0-9]+)?)?"
_ZONE, _ISO = "(?:Z|[-+][0-9]{2}(?::?[0-9]{2})?| UTC)", f"{_YEAR}-{_MONTH}-{_DAY}"
ISO_DATES = {
    "DATE": _ISO,
    "TIMESTAMP": f"{_ISO}(?:[ T]{_CLOCK})?",
    "TIMESTAMPTZ": f"{_ISO}(?:[ T]{_CLOCK}{_ZONE}?)?",
}
#: Short years come before long ones.
_DATE_FORMATS = {
    "day": ["%d/%m/%y", "%d/%m/%Y", "%d-%m-%Y", "%d.%m.%Y"],
    "month": ["%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y"],
    "year": ["%Y/%m/%d", "%Y.%m.%d"],
    "named": [f"%d{gap}%{month}{gap}%{year}" for year in "yY" for gap in " -" for month in "bB"]
    + ["%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"],
}
_CLOCK_FORMATS = ("", " %H:%M:%S", " %H:%M", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p")
_DATES = [
    *((day.replace("%d", "%m"), ("day", "month")) for day in _DATE_FORMATS["month"]),
    *((day, (convention,)) for convention, days in _DATE_FORMATS.items() for day in days),
]
_OTHERS = [
    Format("[-+]?(?i:inf|infinity)", {"plain": "DOUBLE"}),
    Format("(?i:true|false)", {"boolean": "BOOLEAN"}),
    Format(_CLOCK, {"clock": "TIME"}),
    *(Format(pattern, {"iso": kind}) for kind, pattern in ISO_DATES.items()),
    *(
        Format(re.sub("%.|[.]", lambda m: _FIELDS[m[0]], day) + clock, dict.fromkeys(sides, kind))
        for kind, clock in (("DATE", ""), ("TIMESTAMP", f" {_CLOCK}(?: (?i:[ap]m))?"))
        for day, sides in _DATES
    ),
]
_OTHER = re.compile("|".join(f"({other.pattern})" for other in _OTHERS))


def format_of(text: str) -> Format | None:
    """The narrowest format of a cell, or None for text."""
    amount = _AMOUNT.fullmatch(text)
    digits = amount and next((p for p in _NUMBERS if re.fullmatch(p, amount["digits"])), None)
    if not amount or not digits:
        other = _OTHER.fullmatch(text)
        return _OTHERS[other.lastindex - 1] if other and other.lastindex else None
    if amount["before"] in ("", "-", "+") and not amount["after"]:
        return Format(f"[-+]?{digits}", _NUMBERS[digits])
    unit = (amount["currency"] or amount["unit"] or "").strip()
    types = {mark: kind for mark, kind in _NUMBERS[digits].items() if mark != "plain"}
    before, after = (re.sub("[$(+)]", r"[\g<0>]", amount[side]) for side in ("before", "after"))
    return None if _MAGNITUDE.fullmatch(unit) else Format(before + digits + after, types, unit)


def family_of(text: str) -> str | None:
    """Whether a cell is some number, or another typed value. Codes count, and "3 rooms" not."""
    found = format_of(re.sub("^0+(?=[0-9]+(?:$|[.,][0-9]+$))", "", text.strip(PADDING)))
    if found is None or found.unit.isalpha():
        return None
    return "number" if found.types.keys() & {"plain", "point", "comma"} else "other"


def is_value(text: str) -> bool:
    """Whether a column of numbers, dates or booleans could hold it."""
    return text in MARKERS or family_of(text) is not None


def conversion(text: str, convention: str, kind: str) -> str | None:
    """SQL for the value of `text`, or for NULL if it is bad. None where a cast serves."""
    if convention in _DATE_FORMATS:
        formats = [day + clock for clock in _CLOCK_FORMATS for day in _DATE_FORMATS[convention]]
        return f"CAST(try_strptime({text}, {literal(formats)}) AS {kind})"
    if marks := {"point": ".,", "comma": ",."}.get(convention):
        digits = f"regexp_extract({text}, {literal(_DIGITS)})"
        sign = f"if(regexp_matches({text}, '^[^0-9]*[-−(]|[0-9.,][-−]([^0-9]|$)'), -1, 1)"
        return f"TRY_CAST(translate({digits}, {literal(marks + _GAPS)}, '.') AS {kind}) * {sign}"
    return None
