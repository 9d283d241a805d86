"""Which images a run has: those that the config states, those of its prepared data, or those of its first records."""

from collections.abc import Iterable

from hyper_parallel.auto_parallel.sapp_nd.images.load import Images, RowImages
from hyper_parallel.batch import PlacedMedia
from hyper_parallel.config import RunConfig
from hyper_parallel.data import PreparedData, Row, load_processor, load_tokenizer, sample_rows
from hyper_parallel.errors import ConfigError, InputError
from hyper_parallel.models.building.build import has_towers
from hyper_parallel.models.building.stored_adapter import with_model_settled
from hyper_parallel.objectives import Objective, objective_for
from hyper_parallel.objectives.base import data_needs

_USUAL_SIZE = 1024, 1024
_ROWS = 256  # of each source


def find_images(config: RunConfig, objective: Objective) -> Images:
    """It reads no data for a model without towers. Data that cannot be read has no images, and the note says so."""
    if not _may_have_images(config):
        return Images()
    if _stated(config):
        return _made_up(config, objective)
    try:
        rows = sample_rows(config.model, config.data, **data_needs(objective)) if config.data.train else []
    except InputError as error:
        return Images(
            note=f"The data cannot be read, and is taken to be text. For images, set estimate.images. {error}"
        )
    return _of_rows(config, rows, "the data's first records")


def images_of(config: RunConfig, data: PreparedData) -> Images:
    """From rows all over each source, or from the start of a stream."""
    if not data.has_media:
        return Images()
    rows = [each[n] for each in data.training.values() for n in range(0, len(each), -(-len(each) // _ROWS) or 1)]
    return _of_rows(config, rows or next(data.steps(_ROWS)).rows, "the data")


def with_towers(config: RunConfig, images: Images) -> RunConfig:
    return config.with_values({"model.towers": True}) if images.rows else config


def with_towers_settled(config: RunConfig) -> tuple[RunConfig, str | None]:
    """For commands that count no images. Also gives a note, if the data cannot be read."""
    settled = with_model_settled(config)
    if not _may_have_images(settled) or config.model.towers is True:
        return config, None
    if _stated(config):
        return config.with_values({"model.towers": True}), None
    images = find_images(settled, objective_for(config.objective))
    return with_towers(config, images), None if images.rows else images.note


def _stated(config: RunConfig) -> str | None:
    section = config.estimate
    return " ".join(section.setting(key) for key in ("images", "image_size") if not section.is_default(key)) or None


def _may_have_images(config: RunConfig) -> bool:
    """It refuses the keys that ask for images in vain."""
    model, stated = config.model, _stated(config)
    if model.towers is False:
        if stated:
            raise ConfigError(f"{stated} needs the towers, and model.towers=false leaves them out. Remove either.")
        return False
    if not (asked := stated or (model.towers is True and model.setting("towers"))):
        return bool(config.data.train) and has_towers(model)
    if not has_towers(model):
        raise ConfigError(f"{asked} is for images, and {model.path} takes only text. Remove it.")
    return True


def _of_rows(config: RunConfig, rows: Iterable[Row], source: str) -> Images:
    found = [RowImages(len(row), row.media) for row in rows]
    sizes = [[len(media) for _, media in row.media] for row in found]
    if not any(sizes):
        note = f"The towers' weights are counted, but no image, since none was seen in {source}. Set estimate.images."
        as_text = f"No image was seen in {source}, so the towers are left out. If there are any, set estimate.images."
        return Images(note=note if config.model.towers is True else as_text)
    return Images(
        found,
        f"Images are counted as in {len(found):,} rows of {source}: {sum(map(len, sizes)) / len(found):,.1f} a row, "
        f"and up to {max(map(len, sizes)):,}. They take up to {max(map(sum, sizes)):,} tokens of a row, and the "
        f"largest {max(max(each, default=0) for each in sizes):,}.",
    )


def _made_up(config: RunConfig, objective: Objective) -> Images:
    """Evenly spread over a row. Both documents of a pair have them."""
    count, size, length = config.estimate.images or 1, config.estimate.image_size or _USUAL_SIZE, config.data.seq_len
    processor = load_processor(config.model, config.data, load_tokenizer(config.model, config.data))
    if processor is None:
        raise ConfigError(
            f"{_stated(config)} needs the processor and the tokenizer of {config.model.path}, which say what the "
            "towers get of an image. Put their files beside its config.json, or set model.towers=true in its place "
            "to count only the towers' weights."
        )
    ((_, media),) = processor.made_up([size])[1]
    described = f"{count:,} x {len(media):,} tokens, for images of {size[0]} x {size[1]} pixels"
    if count * len(media) > length:
        raise ConfigError(
            f"{_stated(config)} gives a row {described}, and data.seq_len is {length:,}. "
            "Use fewer or smaller images, data.image_pixels, or longer rows."
        )
    gap, documents = (length - count * len(media)) // (2 * count), 2 if objective.records == "pairs" else 1
    placed = [PlacedMedia(n * length // count + gap, media) for n in range(documents * count)]
    return Images([RowImages(documents * length, placed)], f"By {_stated(config)}, each row has {described}.")
