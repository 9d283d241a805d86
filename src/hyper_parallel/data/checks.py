"""Refusing keys of the `data` section that do not go with the objective."""

from typing import get_args

from hyper_parallel.batch import Records
from hyper_parallel.config import DataConfig
from hyper_parallel.config.data import PreferenceField, RecordField
from hyper_parallel.data.reading.sources import sources_of
from hyper_parallel.data.schema import FieldSchema
from hyper_parallel.errors import ConfigError, one_of


def check_settings(data: DataConfig, schema: FieldSchema) -> None:
    _check_field_names(data, schema)
    _check_keys(data, schema.records)


def _check_field_names(data: DataConfig, schema: FieldSchema) -> None:
    of_preferences = get_args(PreferenceField)
    known = (*get_args(RecordField), *(() if schema.records == "text" else of_preferences), *schema.names)
    for source, _ in sources_of(data):
        if unknown := [name for name in source.columns if name not in known]:
            raise ConfigError(
                f"The `columns` of {source.path} have the key {unknown[0]!r}, which is no field of a record or of the "
                f"objective. Use {one_of(known)}, with the column's name as its value."
                + " For pairs set objective.name=dpo, and for judged answers objective.name=kto."
                * (unknown[0] in (*of_preferences, "label"))
            )
    for name in data.ignore_fields:
        if name.strip().lower() in map(str.lower, schema.names):
            raise ConfigError(f"data.ignore_fields names {name!r}, which the objective takes. Remove it there.")


def _check_keys(data: DataConfig, records: Records) -> None:
    if records != "text" and data.overlong == "split":
        raise ConfigError(
            "data.overlong=split would part an answer from its prompt, and the objective scores whole answers. "
            "Use truncate, drop or error."
        )
    if records != "text" and data.train_on == "all":
        raise ConfigError(
            "data.train_on=all would label the prompt, and the objective scores only answers. Use assistant or last."
        )
