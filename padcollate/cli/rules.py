"""`padcollate list`."""

import inspect

import padcollate
from padcollate import registry
from padcollate.errors import CollateError


def list_rules() -> int:
    names = padcollate.available()
    for name in names:
        try:
            summary = (inspect.getdoc(registry.lookup(name)) or "").partition("\n")[0]
        except CollateError as error:
            summary = str(error)
        print(f"{name:{max(map(len, names))}}  {summary}".rstrip())
    return 0
