"""Imported by the fork server: builds what each run would otherwise build for itself."""

import gc
from contextlib import suppress

import httpx  # noqa: F401
from pydantic import BaseModel

from sandrun.records import journal


def _models(base):
    for each in base.__subclasses__():
        yield each
        yield from _models(each)


for _model in _models(BaseModel):
    with suppress(NameError):
        if _model.__module__.startswith("sandrun."):
            _model.model_rebuild()
for _name in journal.EVENT_NAMES.values():
    journal._adapter(_name)
gc.freeze()
