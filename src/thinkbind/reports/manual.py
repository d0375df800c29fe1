"""The output of `thinkbind explain`: the list of causes, a cause's page, and the meaning of an API error."""

import textwrap

from thinkbind.analysis.causes import Cause, list_cause_names, parse_cause
from thinkbind.errors import ThinkbindError
from thinkbind.reports.explanations import list_explanations

_LINE_WIDTH = 100


def render_index() -> str:
    """Return the list of causes, each with its title."""
    width = max(map(len, list_cause_names()))
    lines = [f"{name:{width}}  {_format_title(parse_cause(name))}" for name in list_cause_names()]
    return "\n".join([*lines, "", "For a page: thinkbind explain CAUSE", ""])


def render_page(name: str) -> str:
    """Return the manual page of the cause `name`. Raises `ThinkbindError` if there is no such cause."""
    cause = parse_cause(name)
    title = _format_title(cause)
    return f"# {cause.value}\n\n{title[0].upper()}{title[1:]}.\n\n{cause.page.text}\n"


def explain_query(query: str) -> str:
    """Return the page of the cause that `query` names, or explain the API's errors and reasons that it contains.

    An explanation ends with the page of its likeliest cause, if one fits. Raises `ThinkbindError` if `query` is not
    recognized.
    """
    explanations = list_explanations(query)
    if not explanations:
        if len(query.split()) == 1 and len(query) <= _LINE_WIDTH:
            return render_page(query)
        raise ThinkbindError(
            "that is neither a cause nor an error about thinking; paste the whole error in single quotes, "
            "or run `thinkbind explain` for the causes"
        )
    paragraphs = dict.fromkeys(paragraph for explanation in explanations for paragraph in explanation.paragraphs)
    parts = [textwrap.fill(text, _LINE_WIDTH, break_on_hyphens=False, break_long_words=False) for text in paragraphs]
    if causes := dict.fromkeys(explanation.cause for explanation in explanations if explanation.cause):
        parts.append("The likeliest cause:" if len(causes) == 1 else "The likeliest causes:")
        parts += [render_page(cause).rstrip() for cause in causes]
    return "\n\n".join(parts) + "\n"


def _format_title(cause: Cause) -> str:
    return cause.page.title.format(request="a request", origin="an earlier one")
