"""The base class of every table in a job file."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """An immutable table that rejects unknown keys.

    A validator raises ValueError with the cause and the fix. The loader adds the file and the key.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
