"""Other libraries' data sets, as guard reads them."""

from typing import Any

from guard.data.readers import hugging_face
from guard.data.readers.base import UNSPLIT, Reader, find_part
from guard.data.readers.pipelines import Piped, Pipeline, without_pickles
from guard.data.readers.records import ObjectReader


def open_object(data: Any) -> Reader | None:
    """Return a reader of an object's stored images, unless a function of the user's makes its samples."""
    if hugging_face.holds_images(data) and not hugging_face.is_transformed(data):
        return hugging_face.Objects(data)
    pipeline = Pipeline.of(data)
    return ObjectReader({UNSPLIT: pipeline.samples()}) if pipeline and pipeline.only_decodes else None


def as_torch(data: Any, part: str) -> Any:
    """Return data that ``open_object`` leaves, in the form that best keeps its samples' names."""
    if hugging_face.is_splits(data):
        return data[split_for(data, part)]
    pipeline = Pipeline.of(data)
    return Piped(pipeline) if pipeline and pipeline.is_one_to_one else without_pickles(data)


def split_for(splits: Any, part: str) -> str:
    """Return the name of the split that is this part, or stands in for it."""
    names = hugging_face.split_names(splits)[0]
    return names[find_part(part, list(names), "The data")]
