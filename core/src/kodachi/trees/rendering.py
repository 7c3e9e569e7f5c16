"""Renders trees as text, a DataFrame or SVG, with the original column names and labels."""

import html
import os
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import attrs
import numpy as np
import polars as pl

from kodachi.arrays import AnyArray, Indices
from kodachi.data import Column, Schema
from kodachi.errors import LimitError, SettingError
from kodachi.limits import MAX_RENDERED_NODES
from kodachi.runtime import write_atomically
from kodachi.text import escape_control_characters
from kodachi.trees.tree_arrays import TreeArrays

_MAX_CATEGORIES_SHOWN = 8
# Deeper nodes show their depth as a number, so that text size stays linear in the depth.
_MAX_INDENT_DEPTH = 40

# Sizes in pixels. The layout is left to right, so long names add width per level, not per leaf.
_BOX_WIDTH, _BOX_HEIGHT, _HORIZONTAL_SPACING, _VERTICAL_SPACING, _MARGIN = 216, 62, 28, 8, 12
_PADDING, _LINE_HEIGHT, _BAR_HEIGHT, _MAX_EDGE_WIDTH = 8, 16, 5, 14
_MAX_LINE_CHARS, _MAX_NAME_CHARS = 29, 18
_CLASS_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442")
_TEXT_COLOR, _MUTED_COLOR, _EDGE_COLOR = "#1b1f24", "#57606a", "#c5ccd3"


class _Branch(NamedTuple):
    """A node and the edge from its parent."""

    node: int
    depth: int
    rule: str
    """The condition on the parent's split column, without the column name."""
    parent: int
    is_truncated: bool
    """Whether `max_depth` hides its children."""


def _iter_branches(tree: TreeArrays, schema: Schema, max_depth: int | None) -> Iterator[_Branch]:
    """Yield the nodes of one tree in preorder, down to `max_depth`."""
    if max_depth is not None and max_depth < 0:
        raise SettingError(f"max_depth must be at least 0, or None; got {max_depth}.")
    pending = [(0, 0, "", -1)]
    while pending:
        node, depth, rule, parent = pending.pop()
        is_split = bool(tree.column[node] >= 0)
        is_truncated = is_split and depth == max_depth
        yield _Branch(node, depth, rule, parent, is_truncated)
        if is_split and not is_truncated:
            left, (left_rule, right_rule) = int(tree.left[node]), format_rules(tree, node, schema)
            pending += [(left + 1, depth + 1, right_rule, node), (left, depth + 1, left_rule, node)]


def format_rules(trees: TreeArrays, node: int, schema: Schema) -> tuple[str, str]:
    """Return the conditions on the split column for the left and the right child."""
    column = schema.columns[trees.column[node]]
    missing_left, threshold = trees.missing_left[node], float(trees.threshold[node])
    codes = trees.categories[trees.category_starts[node] : trees.category_starts[node + 1]]
    if len(codes):
        names = _format_categories(column, codes.tolist())
        operators = ("is", "is not") if len(codes) == 1 else ("in", "not in")
        matching, others = (f"{operator} {names}" for operator in operators)
        return (others, matching) if missing_left else (matching, others)
    if threshold == np.inf and not missing_left:
        return "is present", "is missing"
    left, right = _format_comparisons(column, threshold)
    return (f"{left} or missing", right) if missing_left else (left, f"{right} or missing")


def _format_categories(column: Column, codes: list[int]) -> str:
    names = [column.categories[code] or '""' for code in codes[:_MAX_CATEGORIES_SHOWN]]
    if len(codes) > len(names):
        names.append(f"{len(codes) - len(names):,} more")
    return names[0] if len(codes) == 1 else f"{{{', '.join(names)}}}"


def _format_comparisons(column: Column, threshold: float) -> tuple[str, str]:
    if column.kind == "boolean" and 0 <= threshold < 1:
        return "is False", "is True"
    formatted = f"{threshold:.15g}" if column.is_category else column.format_value(threshold)
    return f"≤ {formatted}", f"> {formatted}"


def _has_class_fractions(trees: TreeArrays, schema: Schema) -> bool:
    """Distinguish class fractions from boosting's vector leaves, which hold a score per class."""
    root = trees.value[:1]  # empty if there are no trees
    is_distribution = (root >= 0).all() and (root.sum(axis=1) > 0.999).all()
    return trees.n_values == len(schema.target.classes) and bool(is_distribution)


def _format_prediction(trees: TreeArrays, node: int, schema: Schema, max_values: int = 4) -> str:
    """Format a node's most probable classes with their fractions, or its values."""
    values = trees.value[node]
    if not _has_class_fractions(trees, schema):
        return ", ".join(_format_number(value) for value in values[:max_values])
    top_classes = np.argsort(-values, kind="stable")[:max_values]
    classes = schema.target.classes
    return ", ".join(f"{classes[code]} {values[code]:.1%}" for code in top_classes if values[code])


def _format_weight(trees: TreeArrays, node: int) -> str:
    weight_sum = trees.mass[node]
    return "1 row" if weight_sum == 1 else f"{f'{weight_sum:,.1f}'.removesuffix('.0')} rows"


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"


def render_text(tree: TreeArrays, schema: Schema, max_depth: int | None) -> str:
    lines: list[str] = []
    guides: list[str] = []
    for node, depth, rule, parent, is_truncated in _iter_branches(tree, schema, max_depth):
        line = "all rows"
        if depth:
            is_last = node != tree.left[parent]
            guides[depth - 1 :] = ["   " if is_last else "│  "]
            indent = "".join(guides[: min(depth - 1, _MAX_INDENT_DEPTH)])
            level = f"[{depth}] " if depth - 1 > _MAX_INDENT_DEPTH else ""
            name = schema.columns[tree.column[parent]].name
            line = f"{indent}{'└─' if is_last else '├─'} {level}{name} {rule}"
        if is_truncated or tree.column[node] < 0:
            line += f" → {_format_prediction(tree, node, schema)}"
        lines.append(
            escape_control_characters(
                f"{line} ({_format_weight(tree, node)}){' …' if is_truncated else ''}"
            )
        )
    return "\n".join(lines)


def build_node_frame(trees: TreeArrays, schema: Schema) -> pl.DataFrame:
    tree = np.repeat(np.arange(trees.n_trees), np.diff(trees.starts))
    is_split = pl.Series(trees.column >= 0)
    is_numeric = is_split & pl.Series(np.diff(trees.category_starts) == 0)
    names = pl.Series([column.name for column in schema.columns] + [None], dtype=pl.String)
    category_sets: list[list[str] | None] = [None] * trees.n_nodes
    for node in np.flatnonzero(np.diff(trees.category_starts)):
        codes = trees.categories[trees.category_starts[node] : trees.category_starts[node + 1]]
        category_sets[node] = [
            schema.columns[trees.column[node]].categories[code] for code in codes
        ]
    frame = {
        "tree": tree,
        "node": np.arange(trees.n_nodes) - trees.starts[tree],
        "depth": trees.depths,
        "column": names.gather(trees.column),
        "threshold": pl.Series(trees.threshold).set(~is_numeric, None),
        "categories": pl.Series(category_sets, dtype=pl.List(pl.String)),
        "missing_left": pl.Series(trees.missing_left).set(~is_split, None),
        "left": pl.Series(trees.left).set(~is_split, None),
        "right": pl.Series(trees.left + 1).set(~is_split, None),
        "mass": trees.mass,
    }
    return pl.DataFrame(frame | _build_value_columns(trees, tree, schema))


def _build_value_columns(trees: TreeArrays, tree: Indices, schema: Schema) -> dict[str, AnyArray]:
    classes, width = schema.target.classes, trees.n_values
    if _has_class_fractions(trees, schema):
        names = [f"share_{label}" for label in classes]
    else:
        names = ["value"] if width == 1 else [f"value_{output}" for output in range(width)]
    outputs = {"output": trees.first_output[tree]} if trees.first_output.any() else {}
    return outputs | dict(zip(names, trees.value.T, strict=True))


@attrs.frozen(repr=False)
class TreeDiagram:
    """An SVG diagram of a tree, which a notebook displays inline.

    Args:
        svg: The SVG document.

    Examples:
        >>> tree = kd.fit("tree", penguins, target="species").predictor
        >>> tree.draw(max_depth=2).save("tree.svg")
    """

    svg: str

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the SVG document atomically.

        Args:
            path: The output file.
        """
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(self.svg, encoding="utf-8")

    def _repr_svg_(self) -> str:
        return self.svg

    def __repr__(self) -> str:
        return "<TreeDiagram: display it in a notebook, or call save('tree.svg')>"


class _Corner(NamedTuple):
    x: float
    y: float


def render_svg(tree: TreeArrays, schema: Schema, max_depth: int) -> TreeDiagram:
    if (count := np.count_nonzero(tree.depths <= max_depth)) > MAX_RENDERED_NODES:
        raise LimitError(
            f"This tree has {count:,} nodes down to depth {max_depth}; a drawing holds "
            f"{MAX_RENDERED_NODES:,}. Lower `max_depth`."
        )
    visible = list(_iter_branches(tree, schema, max_depth))
    corners = _compute_layout(tree, visible)
    values = tree.value[[branch.node for branch in visible], 0]
    extent = float(values.min()), float(values.max())
    width = max(corner.x for corner in corners.values()) + _BOX_WIDTH + _MARGIN
    height = max(corner.y for corner in corners.values()) + _BOX_HEIGHT + _MARGIN
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:g} {height:g}" '
        f'width="{width:g}" height="{height:g}" style="max-width:100%;height:auto" role="img" '
        f'aria-label="Decision tree for {_escape_text(schema.target.name)}" '
        'font-family="system-ui,sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        *(_render_edge(tree, branch, corners) for branch in visible[1:]),
        *(_render_node(tree, schema, branch, corners[branch.node], extent) for branch in visible),
        "</svg>",
    ]
    return TreeDiagram("\n".join(elements))


def _compute_layout(tree: TreeArrays, visible: list[_Branch]) -> dict[int, _Corner]:
    """Stack the terminal nodes vertically, and center each split between its children."""
    terminals = [
        branch.node for branch in visible if branch.is_truncated or tree.column[branch.node] < 0
    ]
    tops = {
        node: _MARGIN + index * (_BOX_HEIGHT + _VERTICAL_SPACING) * 1.0
        for index, node in enumerate(terminals)
    }
    for branch in reversed(visible):
        if branch.node not in tops:
            left = int(tree.left[branch.node])
            tops[branch.node] = (tops[left] + tops[left + 1]) // 2
    return {
        branch.node: _Corner(
            _MARGIN + branch.depth * (_BOX_WIDTH + _HORIZONTAL_SPACING), tops[branch.node]
        )
        for branch in visible
    }


def _render_edge(tree: TreeArrays, branch: _Branch, corners: dict[int, _Corner]) -> str:
    """Render the edge from the parent, with a width proportional to the child's weight sum."""
    parent, child = corners[branch.parent], corners[branch.node]
    start, end, middle = (
        parent.y + _BOX_HEIGHT / 2,
        child.y + _BOX_HEIGHT / 2,
        _HORIZONTAL_SPACING / 2,
    )
    fraction = min(float(tree.mass[branch.node]) / (float(tree.mass[0]) or 1), 1)
    return (
        f'<path d="M{parent.x + _BOX_WIDTH:g} {start:g}C{child.x - middle:g} {start:g} '
        f'{child.x - middle:g} {end:g} {child.x:g} {end:g}" fill="none" stroke="{_EDGE_COLOR}" '
        f'stroke-width="{1 + fraction * _MAX_EDGE_WIDTH:.1f}"/>'
    )


def _render_node(
    tree: TreeArrays, schema: Schema, branch: _Branch, corner: _Corner, extent: tuple[float, float]
) -> str:
    name = schema.columns[tree.column[branch.parent]].name if branch.depth else schema.target.name
    size = _format_weight(tree, branch.node)
    predictions = [
        _format_prediction(tree, branch.node, schema, max_values) for max_values in (4, 2, 1)
    ]
    prediction = next(
        (text for text in predictions if len(text) <= _MAX_LINE_CHARS), predictions[-1]
    )
    lines = [name, branch.rule or "all rows", prediction]
    tooltip = [
        *lines[:2],
        predictions[0],
        f"{size}, split further" if branch.is_truncated else size,
    ]
    styles = (
        f'font-weight="600" fill="{_TEXT_COLOR}"',
        f'fill="{_TEXT_COLOR}"',
        f'fill="{_MUTED_COLOR}"',
    )
    limits = (_MAX_NAME_CHARS, _MAX_LINE_CHARS, _MAX_LINE_CHARS)
    texts = "".join(
        f'<text x="{_PADDING}" y="{_LINE_HEIGHT * number}" {style}>'
        f"{_truncate_text(line, max_chars)}</text>"
        for number, (line, style, max_chars) in enumerate(
            zip(lines, styles, limits, strict=True), 1
        )
    )
    return (
        f'<g transform="translate({corner.x:g} {corner.y:g})">'
        f"<title>{'&#10;'.join(map(_escape_text, tooltip))}</title>"
        f'<rect width="{_BOX_WIDTH}" height="{_BOX_HEIGHT}" rx="3" fill="#f6f8fa" '
        f'stroke="{_MUTED_COLOR if branch.is_truncated else _EDGE_COLOR}" '
        f'stroke-dasharray="{4 if branch.is_truncated else 0}"/>{texts}'
        f'<text x="{_BOX_WIDTH - _PADDING}" y="{_LINE_HEIGHT}" text-anchor="end" font-size="11" '
        f'fill="{_MUTED_COLOR}">{size}</text>{_render_bar(tree, schema, branch.node, extent)}</g>'
    )


def _render_bar(tree: TreeArrays, schema: Schema, node: int, extent: tuple[float, float]) -> str:
    """Render stacked class fractions, or the node's value scaled to `extent`."""
    fractions, labels = tree.value[node].tolist(), schema.target.classes
    if not _has_class_fractions(tree, schema):
        (minimum, maximum), labels = extent, (schema.target.name,)
        fractions = [(fractions[0] - minimum) / (maximum - minimum) if maximum > minimum else 1]
    segments, offset = [], 0.0
    for code, fraction in enumerate(fractions):
        if fraction > 0:
            segments.append(
                f'<rect x="{offset * _BOX_WIDTH:.1f}" y="{_BOX_HEIGHT - _BAR_HEIGHT}" '
                f'width="{fraction * _BOX_WIDTH:.1f}" height="{_BAR_HEIGHT}" '
                f'fill="{_CLASS_COLORS[code % len(_CLASS_COLORS)]}">'
                f"<title>{_escape_text(str(labels[code]))}</title></rect>"
            )
            offset += fraction
    return "".join(segments)


def _truncate_text(text: str, max_chars: int) -> str:
    """Truncate `text` to `max_chars` display columns and escape it. The tooltip has it in full."""
    visible = escape_control_characters(text)
    widths = np.cumsum(
        [1 + (unicodedata.east_asian_width(character) in "WF") for character in visible]
    )
    if visible and widths[-1] > max_chars:
        visible = visible[: np.searchsorted(widths, max_chars)] + "…"
    return html.escape(visible)


def _escape_text(text: str) -> str:
    return html.escape(escape_control_characters(text))
