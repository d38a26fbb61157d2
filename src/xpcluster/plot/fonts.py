"""Rendering of user-supplied text: with fallback fonts, and without math or TeX parsing."""

from collections.abc import Iterable
from typing import Any

from matplotlib import font_manager, rcParams

from xpcluster.exceptions import emit_warning

_CJK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans JP", "Source Han Sans", "IPAexGothic", "IPAGothic"),
    *("Hiragino Sans", "Yu Gothic", "Meiryo", "MS Gothic", "TakaoGothic", "VL Gothic"),
)
_PLACEHOLDER = "\N{WHITE SQUARE}"


class FontFallback:
    """The font families that cover the characters of `texts`.

    Create one instance for all the text of a figure, so that missing glyphs cause only one warning.
    """

    def __init__(self, texts: Iterable[str]) -> None:
        families = list(rcParams["font.family"])
        missing_chars = _find_missing_chars(
            families[0], {char for text in texts for char in text if ord(char) > 126}
        )
        installed_families = set(font_manager.get_font_names()) if missing_chars else set()
        for family in (name for name in _CJK_FONTS if name in installed_families):
            if len(still_missing := _find_missing_chars(family, missing_chars)) < len(
                missing_chars
            ):
                families, missing_chars = [*families, family], still_missing
        if missing_chars:
            emit_warning(
                f"no installed font has a glyph for {min(missing_chars)!r}: for Japanese, "
                "install Noto Sans CJK (on Debian, fonts-noto-cjk), and delete Matplotlib's font "
                "cache"
            )
        self._replacements = dict.fromkeys(map(ord, missing_chars), _PLACEHOLDER)
        self._replacements |= dict.fromkeys(range(32), " ")
        #: Keyword arguments for `matplotlib.text.Text`.
        self.text_properties: dict[str, Any] = {
            "fontfamily": families,
            "parse_math": False,
            "usetex": False,
        }

    def sanitize_text(self, text: str) -> str:
        """Replace characters that have no glyph by a square, and control characters by a space."""
        return text.translate(self._replacements)


def _find_missing_chars(family: str, characters: set[str]) -> set[str]:
    if not characters:
        return characters
    font = font_manager.get_font(
        font_manager.findfont(font_manager.FontProperties(family=[family]))
    )
    return {char for char in characters if not font.get_char_index(ord(char))}
