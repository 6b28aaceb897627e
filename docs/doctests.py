"""mkdocstrings reads `Example:` as Markdown, in which `>>>` is a quotation. Under `Examples:` it is a console."""

import re

import griffe


class Doctests(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = re.sub(r"^Example:(?=\n +>>>)", "Examples:", obj.docstring.value, flags=re.M)
