"""What a user may say about how a dataset is read."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """The flags that say how a dataset is read."""

    label_column: str | None = None
    image_column: str | None = None
    image_dir: str | os.PathLike[str] | None = None
    label_separator: str | None = None
    dataset_config: str | None = None
    #: Not a flag, but set for a multi-label adapter: the labels are tags, even if no row has two.
    as_tags: bool = False
