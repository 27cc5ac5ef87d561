"""The ways to write a number, a date or a truth value, as patterns for both RE2 and `re`."""

from dataclasses import dataclass
from typing import Literal

from gpugnok.data.sql_text import literal

#: Missing values, in a column of numbers, dates or truth values.
MARKERS = (
    *("NA", "na", "N/A", "n/a", "N.A.", "n.a.", "#N/A", "<NA>", "NULL", "Null", "null", "(null)"),
    *("None", "none", "NaN", "nan", "NAN", "NaT", "\\N", "?"),
)
PADDING = " \t\u00a0\u202f\u3000"

Family = Literal["number", "date", "truth value"]


@dataclass(frozen=True, eq=False)
class Spelling:
    family: Family
    pattern: str
    type: str
    #: SQL over the text `$x`, which gives NULL for a bad value. None where DuckDB's parser serves.
    sql: str | None = None
    #: The side that it takes, where a value could be read in two ways.
    custom: Literal["point", "comma", "day", "month"] | None = None
    #: Those that read each of its values too, and as the same value.
    wider: tuple["Spelling", ...] = ()
    #: Whether a value may hold a comma, or a unit.
    commas: bool = False
    units: bool = False


_GAPS = " '’\u00a0\u202f\u2009"
_CURRENCY = "[$€£¥₹]"
_LETTER = "A-Za-zµΩ"
_SUFFIX = f"[ \u00a0]?(?:{_CURRENCY}|%|°[CF]?)|[ \u00a0][{_LETTER}][{_LETTER}/²³]{{0,9}}"
UNIT = f"(?P<unit>{_CURRENCY}|(?:{_SUFFIX})$|$)"
_EXPONENT = "(?:[eE][-+]?[0-9]+)?"


def _plain(mark: str) -> str:
    return f"(?:[0-9]+(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}"


def _dressed(mark: str, whole: bool, wider: tuple[Spelling, ...] = ()) -> Spelling:
    """With thousands marks, a unit, or another sign of a negative number."""
    other = "," if mark == "." else "."
    grouped = f"[1-9][0-9]{{0,2}}(?:[{other}{_GAPS}][0-9]{{3}}){{1,5}}"
    if mark == ".":
        grouped += "|[1-9][0-9]?(?:,[0-9]{2}){1,6},[0-9]{3}"  # lakhs and crores
    body = (
        f"{grouped}|[0-9]{{1,18}}" if whole else f"(?:{grouped})(?:[{mark}][0-9]*)?|{_plain(mark)}"
    )
    amount = f"(?:{_CURRENCY} ?)?(?:{body})"
    patterns = f"[-+−]?{amount}|{_CURRENCY}[-−](?:{body})|{amount}[-−]|\\({amount}\\)"
    kind = "BIGINT" if whole else "DOUBLE"
    digits = f"regexp_extract($x, {literal(f'[0-9.,][0-9.,{_GAPS}]*{_EXPONENT}')})"
    size = f"TRY_CAST(translate({digits}, {literal(mark + other + _GAPS)}, '.') AS {kind})"
    sql = f"{size} * if(regexp_matches($x, '^[^0-9]*[-−(]|[0-9][-−]([^0-9]|$)'), -1, 1)"
    custom: Literal["point", "comma"] = "point" if mark == "." else "comma"
    return Spelling("number", f"(?:{patterns})(?:{_SUFFIX})?", kind, sql, custom, wider, True, True)


_POINT, _COMMA = _dressed(".", whole=False), _dressed(",", whole=False)
_GROUPED = _dressed(".", True, (_POINT,)), _dressed(",", True, (_COMMA,))
PLAIN = Spelling(
    "number", f"[-+]?(?:{_plain('.')}|(?i:inf|infinity))", "DOUBLE", None, "point", (_POINT,)
)
_PLAIN_COMMA = Spelling(
    "number", f"[-+]?{_plain(',')}", "DOUBLE", "TRY_CAST(replace($x, ',', '.') AS DOUBLE)", "comma",
    (_COMMA,), commas=True,
)  # fmt: skip
_FRACTIONS = PLAIN, _PLAIN_COMMA, _POINT, _COMMA
#: Codes with leading zeros, or too long for an integer. A number would lose some of their digits.
DIGITS = Spelling("number", "[-+]?[0-9]+", "VARCHAR", wider=_FRACTIONS)
WHOLE = Spelling(
    "number", "[-+]?(?:0|[1-9][0-9]{0,17}|[1-8][0-9]{18})", "BIGINT",
    wider=(DIGITS, *_GROUPED, *_FRACTIONS),
)  # fmt: skip

_DAY, _MONTH, _YEAR = "(?:0?[1-9]|[12][0-9]|3[01])", "(?:0?[1-9]|1[0-2])", "[0-9]{4}"
_MONTH_NAME = (
    "(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_CLOCK = "(?:[01]?[0-9]|2[0-3]):[0-5][0-9](?::[0-5][0-9](?:\\.[0-9]+)?)?"
_CLOCK_FORMATS = ("", " %H:%M:%S", " %H:%M", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p")
_ISO_DAY = f"{_YEAR}-{_MONTH}-{_DAY}"
_ZONED = Spelling(
    "date", f"{_ISO_DAY}(?:[ T]{_CLOCK}(?:Z|[-+][0-9]{{2}}(?::?[0-9]{{2}})?| UTC)?)?", "TIMESTAMPTZ"
)
_STAMP = Spelling("date", f"{_ISO_DAY}(?:[ T]{_CLOCK})?", "TIMESTAMP", wider=(_ZONED,))
ISO_DATES = Spelling("date", _ISO_DAY, "DATE", wider=(_STAMP, _ZONED)), _STAMP, _ZONED


def _dates(
    pattern: str, formats: list[str], custom: Literal["day", "month"] | None = None
) -> tuple[Spelling, ...]:
    """Without a time of day, and with one. Formats for short years come before those for long."""

    def parsed(clocks: tuple[str, ...], kind: str) -> str:
        tried = literal([day + clock for day in formats for clock in clocks])
        return f"CAST(try_strptime($x, {tried}) AS {kind})"

    commas, timed = (
        any("," in day for day in formats),
        f"(?:{pattern})(?: {_CLOCK}(?: (?i:[ap]m))?)?",
    )
    stamp = Spelling(
        "date", timed, "TIMESTAMP", parsed(_CLOCK_FORMATS, "TIMESTAMP"), custom, (), commas
    )
    return Spelling("date", pattern, "DATE", parsed(("",), "DATE"), custom, (stamp,), commas), stamp


def _numeric(first: str, second: str) -> str:
    return f"{first}/{second}/(?:[0-9]{{2}}|{_YEAR})|{first}-{second}-{_YEAR}"


#: Narrow ones first.
SPELLINGS = (
    *(WHOLE, DIGITS, PLAIN, _PLAIN_COMMA, *_GROUPED, _POINT, _COMMA),
    Spelling("truth value", "(?i:true|false)", "BOOLEAN"),
    *(*ISO_DATES, Spelling("date", _CLOCK, "TIME")),
    *_dates(f"{_YEAR}(?:/{_MONTH}/|\\.{_MONTH}\\.){_DAY}", ["%Y/%m/%d", "%Y.%m.%d"]),
    *_dates(
        f"{_numeric(_DAY, _MONTH)}|{_DAY}\\.{_MONTH}\\.{_YEAR}",  # between points, the day is first
        ["%d/%m/%y", "%d/%m/%Y", "%d-%m-%Y", "%d.%m.%Y"],
        "day",
    ),
    *_dates(_numeric(_MONTH, _DAY), ["%m/%d/%y", "%m/%d/%Y", "%m-%d-%Y"], "month"),
    *_dates(
        f"{_DAY}(?: {_MONTH_NAME} |-{_MONTH_NAME}-)(?:[0-9]{{2}}|{_YEAR})",
        [f"%d{gap}%{month}{gap}%{year}" for year in "yY" for gap in " -" for month in "bB"],
    ),
    *_dates(
        f"{_MONTH_NAME} {_DAY},? {_YEAR}",
        [f"%{month} %d{comma} %Y" for month in "bB" for comma in (",", "")],
    ),
)

#: What any spelling of a family reads, but for units that are words.
ANY: dict[Family, str] = {
    "number": "|".join(
        s.pattern.replace(_SUFFIX, f" ?(?:{_CURRENCY}|%)") for s in (PLAIN, _POINT, _COMMA)
    ),
    "date": "|".join(s.pattern for s in SPELLINGS if s.family == "date" and not s.wider),
}
