"""What an agent may do. It stands alone, so that reading a transcript loads no workflow code."""

from typing import Literal

Permissions = Literal["read-only", "edit", "full"]
