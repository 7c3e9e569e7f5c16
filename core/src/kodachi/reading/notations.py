"""Rewrite rules from other notations, such as `Jan 2022` or `5 kg`, to those of `value_parsers`.

One such cell could be a code, so a notation applies only if it fits most of a column.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence

import polars as pl
lazy import babel
lazy import babel.numbers

from kodachi.reading.value_parsers import CellType, count_parsable_cells

_DATE_NAME = re.compile(
    r"(?i)(?<!candi)dat[aeou]|day|time|month|period|yyyy|birth|born|fecha|дата|[日月]"
    r"|(\b|_)(dt|dob|ymd?|at|on|tag|jour|mes|mois|monat)(\b|_)"
)
_DATE_OR_TIME = re.compile(
    r"(?=.{,60}$)(.*(?<!\d)(19|20)\d\d(\D|\d{4}[T _]|$)|.*[^\W\d]{3}\W{1,2}\d\d$"
    r"|-?\d[\d.:]* ?([dhmsap時时]|[AP]\.?M|Uhr)|\d\d?[-.:]\d\d[-.:]\d)"
)
_LOCALES = "en de fr es it pt nl sv da nb fi pl cs sk hu ro tr ru uk el id"
_WORD = r"\p{L}{3,}\.?"
_DAY_START = rf"\d\d?\S* (?:de )?{_WORD}|{_WORD} +\d|\d+[-/.]\d+[-/.]\d"
_NUMBER = r"(\d+(?:\.\d+)?)"
_UNIT = re.compile(
    r"(?=.{,60}$)\s*(?P<prefix>[^\W\d_]{1,3}[$.]?)? ?[-+(\u2212]?[$€£]?[\d.,' ]*\d\)?"
    r"(?!(st|nd|rd|th)$)(?P<suffix> ?(sq\.? |[$€£]?/|°)?[^\W\d_][^\s\d]{0,11}[23]?| ?[°℃℉‰])?\s*"
)

type Rules = tuple[tuple[str, str], ...]
_CLOCK_RULES: Rules = (
    (r"(^|[ T])(\d\d?)[-.h時时] ?(\d\d)[-.m分] ?(\d\d)[s秒]?($|[ Z+.,])", "${1}${2}:${3}:${4}${5}"),
    (r"(^|[ T])(\d\d?) ?[h時时] ?(\d\d)分?$", "${1}${2}:${3}"),
    (r"(\d[ T])(\d\d?)\.(\d\d)$|(\d\d?)\.(\d\d)( ?[AaPpU])", "${1}${2}${4}:${3}${5}${6}"),
    (r"(?i)(^| )(\d\d?)( ?[ap]\.? ?m\.?)$", "${1}${2}:00${3}"),
    (r"(?i)(:\d\d) ?(?:([ap])\.? ?(m)\.?|uhr|h)$", "${1}${2}${3}"),
    (r"(:\d\d:\d\d)[,:](\d)", "${1}.${2}"),
)
_DATE_RULES: Rules = (
    (r"^(\d{4})[年년.] ?(\d\d?)[月월.] ?(\d\d?)[日일.]? ?(\d\d?\D.*)?$", "${1}-${2}-${3} ${4}"),
    (r"(?i)(\d)(?:st|nd|rd|th|er|º)\b| (?:de|of|at|um|à)\b| ?\u0433\.| $", "${1}"),
    (r"^(\d{4})\.?[-/ ]([A-Z][a-z]{2})[-/ ](\d\d?)\.?", "${3} ${2} ${1}"),
    (r"^(\d{4})(?:[-/M]|[年년] ?)(\d\d?)[月월]?$|^(\d\d?)[-/](\d{4})$", "${1}${4}-${2}${3}-01"),
    (r"^([A-Z][a-z]{2}),?[-/ ]?(\d{4})$|^(\d{4})[-/ ]?([A-Z][a-z]{2})$", "1 ${1}${4} ${2}${3}"),
    *(
        (rf"^(\d{{4}})[- ]?Q{n + 1}$|^Q{n + 1}[-/ ](\d{{4}})$", f"${{1}}${{2}}-{3 * n + 1}-1")
        for n in range(4)
    ),
    (r"^(\d{4}):(\d\d):(\d\d) ", "${1}-${2}-${3} "),
    (r"^(\d{4}-\d\d-\d\d|\d\d\w{3}\d{4})[-_:](\d\d\D\d\d)", "${1} ${2}"),
    (r"^(\w{3}) +(\d\d?) (\d\d:.*) (\d{4})$", "${1} ${2} ${4} ${3}"),
    (r" GMT$", " UTC"),
    (r"^(\d{4})(\d\d)(\d\d)[T _](\d\d):?(\d\d):?(\d\d)", "${1}-${2}-${3} ${4}:${5}:${6}"),
)
_MONTH_YEAR = r"^([A-Z][a-z]{2})(?:-| ?')(\d\d)$"
_DIGIT_DATE_RULES: Rules = (
    (r"^((?:19|20)\d\d)([01]\d)(\d\d)(\d\d)(\d\d)(\d\d)?$", "${1}-${2}-${3} ${4}:${5}:0${6}"),
    (r":0(\d\d)$|:(0)$", ":${1}${2}${2}"),
    (r"^((?:19|20)\d\d)([01]\d)(\d\d)(?:\.0)?$", "${1}-${2}-${3}"),
    (r"^((?:19|20)\d\d)\.?([01]\d)$|^(\d\d)\.((?:19|20)\d\d)$", "${1}${4}-${2}${3}-01"),
    (r"^([0-3]?\d)([0-3]\d)((?:19|20)\d\d)$", "${1}/${2}/${3}"),
)
_DURATION_UNITS = ("d|(?i:days?)", "h|(?i:hours?|hrs?)", "m|(?i:min(?:ute)?s?)", "s|(?i:sec\\w*)")
_DURATION_FIELDS = "".join(rf"(?:{_NUMBER} ?(?:{unit})\.?[, ]*)?" for unit in _DURATION_UNITS)
_DURATION_RULES: Rules = ((f"^(-?){_DURATION_FIELDS}$", "${1}P0${2}DT0${3}H0${4}M0${5}S"),)


def is_date_name(name: str) -> bool:
    """Return whether a column name suggests that digits such as 20210101 are dates."""
    return bool(_DATE_NAME.search(name))


def may_have_notation(sample: Sequence[str]) -> bool:
    """Return whether `sample` is worth passing to `rewrite_cells`, which is much slower."""
    match_count = sum(bool(_DATE_OR_TIME.match(cell.strip())) for cell in sample)
    return 2 * match_count > len(sample) or detect_unit(sample) is not None


def rewrite_cells(
    cells: pl.Series, sample: pl.Series, name: str, expected: CellType | None, unit: str | None
) -> tuple[pl.Series, CellType] | None:
    """Return `cells` rewritten, and their type, if that makes more of them parsable.

    `expected` is the type that a model requires, and `unit` is the result of `detect_unit`.
    """
    digit_rules = _DIGIT_DATE_RULES if expected or is_date_name(name) else ()
    date_rules = digit_rules + _DATE_RULES + _CLOCK_RULES
    # Jan-22 is a month, unless few months and many numbers up to 31 suggest days.
    months, numbers = (sample.str.extract(_MONTH_YEAR, group) for group in (1, 2))
    if expected or months.n_unique() >= numbers.n_unique() or (numbers > "31").any():
        date_rules += ((_MONTH_YEAR, "1 ${1} ${2}"),)
    rewriters: dict[CellType, Callable[[pl.Series], pl.Series]] = {
        CellType.DATE: lambda column: _apply_rules(_translate_months(column), date_rules),
        CellType.TIME: lambda column: _apply_rules(column, _CLOCK_RULES),
        CellType.NUMBER: lambda column: _strip_unit(column, unit) if unit else column,
        CellType.DURATION: lambda column: _apply_rules(column, _DURATION_RULES),
    }
    best, best_count = None, 0 if expected else cells.count() // 2
    for cell_type in [expected] if expected else rewriters:
        rewritten = rewriters.get(cell_type, pl.Series.clone)(sample)
        if rewritten.equals(sample) or 2 * count_parsable_cells(rewritten, cell_type) < len(sample):
            continue
        rewritten = rewriters[cell_type](cells)
        count = count_parsable_cells(rewritten, cell_type)
        # 10.03.04 is a date, unless other cells of its column parse only as times.
        is_date = cell_type is CellType.TIME and not expected
        if count > max(best_count, is_date and count_parsable_cells(cells, CellType.DATE)):
            best, best_count = (rewritten, cell_type), count
    return best


def detect_unit(sample: Sequence[str]) -> str | None:
    """Return the unit or currency code that most cells of `sample` have, if there is one."""
    units: Counter[str] = Counter()
    for match in filter(None, map(_UNIT.fullmatch, sample)):
        prefix, suffix = match["prefix"] or "", match["suffix"] or ""
        # 3G and 12A are codes, and 1.2M may be on another scale than its neighbors.
        is_code = len(suffix) == 1 and suffix.isupper() and ("." not in match[0] or suffix in "MB")
        if bool(prefix) != bool(suffix) and not is_code and (suffix or _is_currency(prefix)):
            units[re.sub(r"(?<=\w{3})s$|\.$", "", (prefix or suffix).strip().lower())] += 1
    common = (unit for unit, count in units.items() if 2 * count > len(sample))
    return next((unit for unit in common if unit not in _load_month_names()), None)


def _is_currency(prefix: str) -> bool:
    is_symbol = prefix.endswith("$") or prefix.rstrip(".") in ("Rs", "Rp", "kr", "Fr")
    return is_symbol or (len(prefix) == 3 and babel.numbers.is_currency(prefix))


def _strip_unit(cells: pl.Series, unit: str) -> pl.Series:
    pattern = pl.escape_regex(unit) + ("s?" if len(unit) > 2 else "")
    stripped = cells.str.replace(r"(\d)[kK]$", "${1}e3") if unit == "k" else cells
    return stripped.str.replace(rf"(?i)^(-?){pattern}\.? ?| ?{pattern}\.?$", "${1}")


def _apply_rules(cells: pl.Series, rules: Rules) -> pl.Series:
    replaced = functools.reduce(lambda text, rule: text.str.replace_all(*rule), rules, pl.first())
    return cells.to_frame().select(replaced).to_series()


def _translate_months(cells: pl.Series) -> pl.Series:
    """Drop a leading weekday, and replace month names with their English abbreviations."""
    if not cells.str.contains(r"\p{L}{2}").any():
        return cells
    cells = cells.str.replace(rf"^[\p{{L}}-]+\.?,? ({_DAY_START})", "${1}")
    words = cells.str.extract(_WORD, 0)
    months = words.str.to_lowercase().str.strip_chars_end(".")
    months = months.replace_strict(_load_month_names(), default=None)
    parts = cells.str.extract_groups(f"^(.*?){_WORD}(.*)$").struct.unnest()
    return (parts["1"] + months + parts["2"]).fill_null(cells).alias(cells.name)


@functools.cache
def _load_month_names() -> dict[str, str]:
    """Map CLDR's month names to English abbreviations. No two of `_LOCALES` conflict."""
    english = babel.Locale("en").months["format"]["abbreviated"]
    return {"mrz": "Mar"} | {
        name.lower().rstrip("."): english[number]
        for locale in _LOCALES.split()
        for context in ("format", "stand-alone")
        for width in ("wide", "abbreviated")
        for number, name in babel.Locale(locale).months[context][width].items()
    }
