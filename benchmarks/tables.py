def table(rows: list[dict[str, str]]) -> str:
    """Markdown, from each row's cells by heading."""
    headings = list(rows[0])
    lines = [headings, ["---"] * len(headings), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
