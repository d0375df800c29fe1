"""Rewrites the model table in rules.md from the built-in rules: `python docs/model_table.py`."""

import re
from pathlib import Path

from thinkbind.binding.models import Model, Rules, load_rules

HEADINGS = ["Model", "Also reads", "Prefix check", "Account-bound", "`thinking.type` (default)"]
HEADINGS += ["System messages", "Per-message effort"]


def shorten_model_id(model_id: str) -> str:
    """Return `model_id` without the `claude-` prefix."""
    return model_id.removeprefix("claude-")


def format_boolean(value: bool) -> str:
    """Return "yes" or "no"."""
    return "yes" if value else "no"


def format_cells(model: Model, rules: Rules) -> tuple[str, ...]:
    """Return the cells of the row for `model`, except its name."""

    def add_grade(field: str, text: str) -> str:
        return f"{text} (assumed)" if field in model.assumed else text

    others = [shorten_model_id(other) for other in rules.models if other in model.reads and other != model.id]
    exceptions = f"; none on {', '.join(model.unchecked_on)}" if model.unchecked_on else ""
    return (
        add_grade("reads", ", ".join(others) if model.known else "all"),
        model.prefix_check.replace("_", " ") + exceptions,
        add_grade("account_bound", format_boolean(model.account_bound)),
        f"{', '.join(model.thinking_types)} ({'on' if model.thinks_by_default else 'off'})",
        format_boolean(model.system_messages),
        format_boolean(model.per_message_effort),
    )


def update_model_table(page: str) -> str:
    """Return the Markdown `page` with a regenerated model table. Models with equal cells share a row."""
    rules = load_rules()
    names_by_cells: dict[tuple[str, ...], list[str]] = {}
    for model in map(rules.get_model, rules.models):
        names_by_cells.setdefault(format_cells(model, rules), []).append(
            shorten_model_id(model.id) + "†" * model.earlier
        )
    rows = [HEADINGS, ["---"] * len(HEADINGS), *([", ".join(names), *row] for row, names in names_by_cells.items())]
    rows.append(["any other id (assumed)", *format_cells(rules.get_model("unknown"), rules)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"^\| Model \|.*\n(\|.*\n)*", lambda _: table, page, count=1, flags=re.MULTILINE)


if __name__ == "__main__":
    path = Path(__file__).with_name("rules.md")
    path.write_text(update_model_table(path.read_text("utf-8")), "utf-8")
