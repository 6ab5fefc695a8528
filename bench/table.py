"""Ratios of times as a Markdown table."""


def as_markdown(rows, has_targets=True):
    lines = [("Work", "Shape", "fastcl", "Against", "Its time", "Ratio", "Target"), ("---",) * 7]
    above = (None, None)
    for row in rows:
        own = (
            row["work"] if row["work"] != above[0] else "",
            row["shape"],
            _time(row["seconds"][0], row["notes"][0]),
        )
        is_new, above = (row["work"], row["shape"]) != above, (row["work"], row["shape"])
        ratio, target = row["ratio"], row["target"]
        verdict = "" if target is None else f"{target}{'' if ratio >= target else ', **missed**'}"
        theirs = row["baseline"], _time(row["seconds"][1], row["notes"][1])
        lines.append((*(own if is_new else ("",) * 3), *theirs, three_digits(ratio), verdict))
    return "\n".join(f"| {' | '.join(line if has_targets else line[:-1])} |" for line in lines)


def three_digits(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def _time(seconds, note):
    units = ((1, "s"), (1e-3, "ms"), (1e-6, "µs"))
    size, unit = next((pair for pair in units if seconds >= pair[0]), units[-1])
    return f"{three_digits(seconds / size)} {unit}" + (f" ({note})" if note else "")
