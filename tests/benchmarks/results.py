"""The results file: a CSV with one row for each case and peer."""

import csv
import platform


def build_rows(area, case_name, measurements, ratios, cpu):
    ours = next(iter(measurements.values()))
    for peer_name, ratio, target in ratios:
        peer = measurements[peer_name]
        yield {
            "area": area,
            "case": case_name,
            "peer": peer_name,
            "milliseconds": f"{ours.seconds * 1e3:.6g}",
            "ratio": f"{ratio:.2f}",
            "target": f"{target:.2g}",
            "loss_ratio": f"{ours.loss / peer.loss:.3f}" if ours.loss and peer.loss else "",
            "peak_mb": f"{abs(ours.peak_mb or 0):.0f}",
            "peer_peak_mb": f"{abs(peer.peak_mb or 0):.0f}",
            "cpu": cpu,
            "python": ".".join(platform.python_version_tuple()[:2]),
        }


def read_results(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def update_results(path, new_rows):
    """Replace the rows of one case in the file at `path`, or add them."""
    rows_by_case = {}
    for row in read_results(path) if path.exists() else []:
        rows_by_case.setdefault((row["area"], row["case"]), []).append(row)
    rows_by_case[new_rows[0]["area"], new_rows[0]["case"]] = new_rows
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(new_rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for rows in rows_by_case.values() for row in rows)
