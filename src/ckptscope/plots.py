"""The look that all charts share, and their way out to a page or a file."""

import io
import textwrap
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ckptscope.errors import UsageError
from ckptscope.files import PLOT, replacing
from ckptscope.text import GIB

INK, FAINT = "#1c2330", "#6b7280"
# Okabe and Ito's palette, which readers with colour blindness can tell apart.
ORANGE, SKY, GREEN, BLUE, RED, PINK = (
    "#e69f00",
    "#56b4e9",
    "#009e73",
    "#0072b2",
    "#d55e00",
    "#cc79a7",
)
GREY = "#c4c9d1"
MODE_COLOURS = {
    "stock": RED,
    "huge-pages": ORANGE,
    "article": PINK,
    "fast": BLUE,
    "kept": GREEN,
    "prepared": GREEN,
    "floor": FAINT,
    "skip-zeros": SKY,
    "direct": PINK,
    "parked": SKY,
    "direct-kept": ORANGE,
}
WIDE, NARROW = 10.5, 4.0  # inches: for a desk's screen, and for a phone's
_TITLE_LETTERS_AN_INCH, _TITLE_LINE_INCHES = 9, 0.2
_IN_THE_DARK = {INK: "#e4e8ee", FAINT: "#a3acb9", GREY: "#6b7280", "#ffffff": "#14181f"}
# A picture in a page follows the reader's choice of a dark theme by a style sheet of its own.
_DARK = (
    "<style>@media screen and (prefers-color-scheme: dark) {"
    + "".join(
        f'[style*="{paint}: {light}"] {{ {paint}: {dark} !important }}'
        for paint in ("fill", "stroke")
        for light, dark in _IN_THE_DARK.items()
    )
    + "}</style></svg>"
)


def figure(title: str, height: float, width: float = WIDE) -> Figure:
    """The title states the finding."""
    made = Figure(figsize=(width, height), layout="constrained")
    made.suptitle(
        title, x=0.005, ha="left", fontsize=12, fontweight="bold", color=INK, parse_math=False
    )
    return made


def tidy(axes: Axes, x_label: str, y_label: str = "", title: str = "") -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(which="both", color=GREY, labelcolor=INK, labelsize=9)
    axes.set_xlabel(x_label, color=FAINT, fontsize=9)
    axes.set_ylabel(y_label, color=FAINT, fontsize=9)
    axes.set_title(title, loc="left", fontsize=10, color=INK, parse_math=False)


def ceiling(axes: Axes, name: str, bytes_per_s: float | None) -> None:
    if bytes_per_s:
        level = bytes_per_s / GIB
        axes.axhline(level, color=INK, linewidth=1, linestyle="--" if name == "pinned" else ":")
        axes.annotate(
            f"{name} copy, {level:.1f} GiB/s",
            (1, level),
            xycoords=axes.get_yaxis_transform(),
            xytext=(0, 3),
            textcoords="offset points",
            ha="right",
            fontsize=8,
            color=INK,
        )


def legend(made: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    once = dict(zip(labels, handles, strict=True))
    columns = 2 if made.get_figwidth() < WIDE else 7 if len(once) <= 7 else 5
    made.legend(
        once.values(),
        once.keys(),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=9,
        labelcolor=INK,
    )


def check_name(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"cannot draw in {path}: give it a name that ends in .png, .svg or .pdf")


def render(made: Figure, kind: str) -> bytes:
    output = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "ckptscope"}):
        made.savefig(
            output, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None
        )
    return output.getvalue()


def for_page(made: Figure) -> bytes:
    """Return an SVG that suits a light or a dark page. It has its own title and background, so
    that it can still be read once it is saved from there."""
    lines = textwrap.wrap(made.get_suptitle(), int(made.get_figwidth() * _TITLE_LETTERS_AN_INCH))
    made.texts[0].set_text("\n".join(lines))
    made.set_figheight(made.get_figheight() + _TITLE_LINE_INCHES * (len(lines) - 1))
    return render(made, "svg").replace(b"</svg>", _DARK.encode())


def save(made: Figure, path: Path) -> None:
    with replacing(path, PLOT) as file:
        file.write(render(made, path.suffix[1:].lower()))
