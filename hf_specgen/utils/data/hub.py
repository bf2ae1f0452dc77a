"""Records that `datasets` reads: from the Hub, a folder or a Parquet file."""

import os
from itertools import islice

from ..text import first_sentence
from .fields import Records
from .limits import MOST_ROWS


def read_dataset(name: str, config: str = "", split: str = "") -> Records:
    try:
        import datasets
    except ImportError as error:
        raise ValueError(f"Reading {name!r} needs `datasets`: run `pip install 'hf_specgen[train]'`.") from error
    try:
        if os.path.isfile(name):
            splits = datasets.load_dataset("parquet", data_files=name, streaming=True)
        elif os.path.isfile(os.path.join(name, "state.json")):  # from `Dataset.save_to_disk`
            splits = {"train": datasets.load_from_disk(name)}
        else:
            splits = datasets.load_dataset(name, config or None, streaming=True)
        split = split or next((one for one in splits if one.startswith("train")), next(iter(splits)))
        if split not in splits:
            raise LookupError(f"its splits are {', '.join(splits)}")
        for number, row in enumerate(islice(splits[split], MOST_ROWS), start=1):
            yield f"{name}, row {number}", row
    except Exception as error:  # `datasets` and the libraries that it uses raise many exception types
        remedy = "check your connection and the name, which is 'owner/name[:config[:split]]'"
        if os.path.exists(name):
            remedy = "check that its files are complete and in the format that their names say"
        raise OSError(f"Cannot read the data set {name!r} ({first_sentence(error)}): {remedy}.") from error
