"""Text and JSON output of a leaderboard and a final result."""

from collections.abc import Container

lazy import attrs
lazy import polars as pl

from kodachi.cli.terminal import print_json, print_stdout, print_table, replace_options_with_flags
lazy from kodachi.model_selection import Board, Final, Study
lazy from kodachi.reporting import format_verdict


def print_results(study: Study, board: Board | None, final: Final | None, as_json: bool) -> None:
    """Print the leaderboard and the final result, where present, as text or JSON."""
    if as_json:
        print_json(_build_json_result(study, board, final))
        return
    target = study.target
    positive = "" if target.positive is None else f" (positive: {target.classes[target.positive]})"
    print_stdout(f"{target.task.capitalize()} of {target.name}{positive}: {study.procedure}")
    if board is not None:
        _print_leaderboard(board)
    if final is not None:
        _print_final_result(final)


def _print_leaderboard(board: Board) -> None:
    print_stdout(f"\nLeaderboard: {board.heading}\n")
    print_table(board.summary.drop("gap"))
    print_notes([*board.findings, *board.notes])


def _print_final_result(final: Final) -> None:
    print_stdout(f"\nTest scores of {final.name}, with 95% intervals\n")
    print_scores(final.scores, final.notes, [final.threshold, *final.notes])
    verdict = format_verdict(final)
    print_stdout(f"\n{verdict.headline}")
    print_notes([*verdict.warnings])


def print_scores(scores: pl.DataFrame, warnings: Container[str], notes: list[object]) -> None:
    """Print `scores`, then each `reason` that is not among `warnings`, and then `notes`."""
    print_table(scores.drop("reason"))
    reasons = scores.select("metric", "reason").drop_nulls().iter_rows()
    metric_notes = (f"{name}: {reason}" for name, reason in reasons if reason not in warnings)
    print_notes([*metric_notes, *notes])


def print_notes(notes: list[object]) -> None:
    """Print the non-empty `notes` as a list."""
    if lines := [f"- {note}" for note in notes if note]:
        print_stdout()
        for line in lines:
            print_stdout(replace_options_with_flags(line))


def _build_json_result(study: Study, board: Board | None, final: Final | None) -> dict[str, object]:
    result: dict[str, object] = {"target": study.target.name, "task": study.task}
    notes = [*(finding.message for finding in study.findings), *study.notes]
    if board is not None:
        result |= {"metric": board.metric, "leaderboard": board.table.to_dicts()}
        notes += board.notes
    if final is not None:
        threshold = final.threshold and attrs.asdict(final.threshold)
        result |= {"model": final.name, "test": final.scores.to_dicts(), "threshold": threshold}
        notes += (*final.notes, *format_verdict(final).warnings)
    return result | {"notes": list(dict.fromkeys(notes))}
