"""Fill in a page's template, with every value escaped."""

import jinja2


def filled(template: str, **values: object) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cmc.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return encoded(environment.get_template(template).render(values))


def encoded(text: str) -> bytes:
    """A file name or a JSON string can hold a lone surrogate, which UTF-8 cannot."""
    return text.encode(errors="backslashreplace")
